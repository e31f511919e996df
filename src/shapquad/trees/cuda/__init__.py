"""The tree games on an NVIDIA GPU. They plan as the CPU's do."""
