"""Every patch of Megatron-Core, and of torch as Megatron sees it, each with its reason."""
