"""Locates the interlobar fissures: their surfaces, their prior, their appearance in a CT, and the fit."""
