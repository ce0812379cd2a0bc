"""The arithmetic of secure sums and of differential privacy. Internal."""
