"""The lungs' anatomy at the time of the SPECT: from the scanner's own CT, or checked against the SPECT."""
