"""From shapes or breaths to the modes of a model."""
