"""Defaults of `track`, apart from the numerics so that `--help` stays quick. docs/gating.md gives the sources."""

DEFAULT_ISODOSE_PERCENT = 95.0  # van Herk et al. 2000: the minimum dose to the target, for 90% of patients
LUNG_PENUMBRA_MM = 6.4  # a standard deviation
