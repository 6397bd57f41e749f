"""Optimizers: the rules that turn gradients into steps. They need no import of torch."""
