"""Emphysema by lobe: densitometry, the parametric response map, and candidates for volume reduction."""
