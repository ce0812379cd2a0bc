"""The YAML presets."""
