"""Corrects a registration with pairs of points or contours."""
