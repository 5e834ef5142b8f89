"""distrl's own engine: the trainer's model on a paged cache, with continuous batching."""
