"""The stored format, and statistics over it. Nothing here needs torch."""

FORMAT_VERSION = 2
# The name of the noisy runs where they stand beside the baselines. They are the root of the tree.
NOISY = "noisy"
