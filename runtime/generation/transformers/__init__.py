"""Generation with a model that transformers computes."""
