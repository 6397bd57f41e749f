"""The random stream, and the noise paths and minibatches that are drawn from it."""
