"""Engines advance a batch of paths by some steps. They neither record nor report."""
