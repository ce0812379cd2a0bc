"""The ways of turning a task's final model into the model that predicts."""
