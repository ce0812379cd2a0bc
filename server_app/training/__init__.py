"""Planning a stage of a run, training it, and evaluating its model."""
