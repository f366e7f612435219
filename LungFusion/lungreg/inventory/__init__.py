"""From a DICOM export to a table of its patients and series, and to a batch's list."""
