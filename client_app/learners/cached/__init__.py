"""Methods whose sites keep some real images of earlier tasks."""
