"""Commissioning of a registration system with known deformations of a CT, after AAPM TG-132."""
