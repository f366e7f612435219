"""CT ventilation."""
