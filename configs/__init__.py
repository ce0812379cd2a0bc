"""Settings files: presets/ to start from, papers/ for published experiments and our benchmarks, and sweeps/."""
