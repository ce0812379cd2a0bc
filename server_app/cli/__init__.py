"""The `can-flower` command. Internal."""
