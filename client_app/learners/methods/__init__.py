"""Each method's site half. Internal."""
