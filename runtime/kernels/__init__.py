"""Tuned kernels, each beside the plain torch that is its oracle. Nothing here knows of models or ranks."""
