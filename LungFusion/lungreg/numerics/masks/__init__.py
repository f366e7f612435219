"""Masks and surfaces: propagation, rasterization, distances and meshes."""
