"""A small language model, built from torch's own layers, and the examples that it learns."""
