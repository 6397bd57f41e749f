"""From a scenario to recordings: the plan, the one loop, and running the batches."""
