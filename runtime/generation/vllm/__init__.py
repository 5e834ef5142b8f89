"""vLLM behind the generation protocol: one engine in each rank's own process. Only this package imports vLLM."""
