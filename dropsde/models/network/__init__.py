"""Linear regression, multilayer perceptrons and convolutional networks."""
