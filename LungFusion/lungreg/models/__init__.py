"""Statistical deformation models: their training, their file format, and fitting one to an image."""
