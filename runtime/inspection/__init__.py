"""`distrl inspect`: what a run would make of its data and rewards, found in one process with the run's own code."""
