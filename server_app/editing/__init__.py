"""Changes to a finished run that need no site."""
