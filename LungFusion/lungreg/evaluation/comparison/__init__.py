"""Compares registration methods over a series."""
