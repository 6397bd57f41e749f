"""A user's own model: a whole torch module, a feature map, or a plain loss."""
