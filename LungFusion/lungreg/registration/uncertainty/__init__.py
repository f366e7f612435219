"""Measures of a registration's accuracy: image similarity and the error bound."""
