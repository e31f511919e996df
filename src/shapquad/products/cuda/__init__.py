"""The product games on an NVIDIA GPU."""
