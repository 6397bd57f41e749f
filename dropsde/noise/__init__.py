"""The random stream, the noise processes, and the paths and minibatches drawn from the stream."""
