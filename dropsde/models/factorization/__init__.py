"""Matrix sensing and completion, which fit a matrix as the product of two factors."""
