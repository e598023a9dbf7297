"""Training and evaluation runs, and checkpoints."""
