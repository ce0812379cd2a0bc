"""How the server reaches the sites: who is there, and the one loop through which every exchange goes."""
