"""The data model: grids, volumes, doses, structures, findings and tables. No numba."""
