"""The forms that every library's models are read into. Arrays and their checks, nothing else."""
