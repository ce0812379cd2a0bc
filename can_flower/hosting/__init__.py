"""What `serve` and `join` share. Nothing here imports torch."""
