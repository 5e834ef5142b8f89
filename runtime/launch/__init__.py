"""The programs that the emitted Slurm script and RayJob start."""
