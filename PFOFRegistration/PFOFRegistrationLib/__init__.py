"""The sections and logic of PFOFRegistration for guides, 4D series, dose statistics and accuracy."""
