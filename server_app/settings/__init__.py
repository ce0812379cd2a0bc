"""Reading a run's settings from presets, files and overrides."""
