"""The model of a gamma camera and its reconstruction."""
