"""The site halves of the methods."""
