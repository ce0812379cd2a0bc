"""Long experiments. Not part of the installed product."""
