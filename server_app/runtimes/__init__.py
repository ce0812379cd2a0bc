"""Where the sites run: in this process, on Ray, or on their own hosts."""
