"""The server's half of synthetic replay: inversion, the pool of images, and buffers."""
