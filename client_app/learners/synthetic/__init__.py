"""The other methods that replay generated images or features."""
