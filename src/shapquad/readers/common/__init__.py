"""What the readers share. `dispatch` picks the reader for a model, so start there."""
