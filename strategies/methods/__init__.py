"""Each method's server half. Internal."""
