"""Backbones, the growing classifier, the predictor that users load, and the image generators."""
