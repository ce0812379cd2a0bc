"""Methods in which each site has a predictor of its own."""
