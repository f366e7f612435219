"""DICOM images: their pixels, geometry and phases."""
