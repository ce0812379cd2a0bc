"""Synthetic replay: CAN's equations, and what the methods that synthesise share. Internal."""
