"""Transform files of ITK, elastix and ANTs."""
