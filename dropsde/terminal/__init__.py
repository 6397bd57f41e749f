"""What a run prints: the plan before it, progress during it, and a table after it."""
