"""What only simulated sites do."""
