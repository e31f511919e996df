"""The forms that every library's models are read into, and what ties them to the caller's data."""
