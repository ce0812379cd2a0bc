"""The training loop, and the devices and seeds that it runs on."""
