"""Files that are written atomically and carry checksums."""
