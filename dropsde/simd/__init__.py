"""What the CPU kernels are built from: explicit vectors, compilation, its cache, and threads."""
