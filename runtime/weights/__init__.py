"""Moves weights between Hugging Face folders, ranks and checkpoints, as slices of canonical tensors."""
