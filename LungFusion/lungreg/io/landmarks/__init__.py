"""Landmark files."""
