"""The noises inside torch modules, for a user's own training loop.

`layer` has `NoiseLayer`, and `replacement` has `replace_dropout`, which gives a module's parts the
classes of `subclasses`. `dropouts` catches calls of torch's dropout functions, with the help of
`attention` and `axes`; the runner uses it too. Correlated noise is kept in `state`, and reaches a
forward pass through `operators`.
"""
