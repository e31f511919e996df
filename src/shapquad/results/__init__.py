"""What the explainers return."""
