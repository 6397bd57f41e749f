"""Figures of stored results, one function for each. Nothing here simulates."""
