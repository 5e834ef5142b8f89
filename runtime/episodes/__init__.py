"""Episodes: environments, tools, the turn loop, the agents' endpoint, and the batches that are under way."""
