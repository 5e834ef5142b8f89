"""The engine for distrl's own families: Megatron-Core, under every layout."""
