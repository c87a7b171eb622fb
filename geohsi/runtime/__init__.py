"""Running torch: devices, inference sessions and the training loop."""
