"""Methods that hold the weights or the outputs near the old model's."""
