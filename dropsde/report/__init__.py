"""Figures from stored results: one function per figure. Nothing here simulates."""
