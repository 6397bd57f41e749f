"""Closed forms: pure functions of weights and settings."""
