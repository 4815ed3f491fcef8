"""Sweeps: Hydra's sweeper chooses the jobs, and they run here or on Slurm."""
