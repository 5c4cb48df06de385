"""Training: the trainer, its hooks, and starting its processes."""
