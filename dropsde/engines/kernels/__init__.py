"""Compiled inner loops. Each takes exactly the torch engine's steps, only faster."""
