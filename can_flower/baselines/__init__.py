"""The networks and equations that both halves of a baseline need. Internal."""
