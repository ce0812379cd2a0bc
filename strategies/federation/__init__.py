"""Who is there, how messages reach them, and the round. Internal."""
