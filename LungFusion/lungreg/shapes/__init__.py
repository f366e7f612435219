"""Alignment of two shapes, and measures of their overlap and surface distance."""
