"""Backbones, the growing classifier and the image generator. Internal."""
