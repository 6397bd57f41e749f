"""Results in; labelled estimates and a one-line verdict out."""
