"""The server's host: its kits, its SuperLink behind a gate, and runs on that."""
