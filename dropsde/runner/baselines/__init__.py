"""Baselines: what is shown beside each run, and the job that computes it."""
