"""Moves weights between Hugging Face folders, ranks and checkpoints, all through one table of slices."""
