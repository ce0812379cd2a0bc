"""A site's node config, images and stored state."""
