"""A course of radiotherapy: dose accumulation over the scans of its fractions, and trends of the anatomy."""
