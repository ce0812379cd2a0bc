"""Changes to a finished run that need no site, and the check of what it stores."""
