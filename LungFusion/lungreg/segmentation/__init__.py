"""The body, the lungs and the lobes of a CT."""
