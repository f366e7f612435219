"""From a registered SPECT to regional percentages, their uncertainty and postoperative predictions."""
