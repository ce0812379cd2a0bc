"""What the site halves of several methods are built from. Internal."""
