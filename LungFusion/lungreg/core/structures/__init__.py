"""Structures, with their names, roles and contour geometry."""
