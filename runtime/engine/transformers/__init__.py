"""The second engine: any causal language model of transformers, run by its own code and sharded by FSDP2."""
