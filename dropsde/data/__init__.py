"""Reading data sets: one file per format, and their downloads."""
