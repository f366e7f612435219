"""RTSTRUCT and SEG."""
