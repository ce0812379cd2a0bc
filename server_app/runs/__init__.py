"""The run directory, its results and its report. Internal."""
