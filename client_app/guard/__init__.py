"""What stands between a site's images and the server: its policy, noise, masks and audit log."""
