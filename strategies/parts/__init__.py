"""What the server halves of several methods are built from. Internal."""
