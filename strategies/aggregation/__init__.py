"""All that is added up over sites. Internal."""
