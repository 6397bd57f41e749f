"""The noise inside torch modules: `replace_dropout`, `NoiseLayer`, and catching dropout calls."""
