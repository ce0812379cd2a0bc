"""What the server's half and the sites' half of each method share, and the table of all methods."""
