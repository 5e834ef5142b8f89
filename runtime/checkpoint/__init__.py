"""A run's checkpoints as folders: where they are, what each holds, and whether a plan can resume from one."""
