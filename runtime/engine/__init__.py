"""Language models on Megatron-Core, or on transformers. Nothing here imports Ray."""
