"""A shallow ReLU student that learns a teacher of the same form."""
