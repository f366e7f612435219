"""Kernels and the thread pool: interpolation, filters, displacement fields and similarity."""
