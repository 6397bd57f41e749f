"""The ground that the CPU kernels stand on: explicit vectors, compilation and threads."""
