"""One home for each family of models: its settings, objective, kernels, probe and figures."""
