"""Figures of stored results.

`pages` arranges any sweep as rows and columns, `painter` draws one variable, and `style` holds the
look. A figure is a function of a page, in `quantities`, `theory`, `noise` or a model's own folder.
`gallery` finds those that apply. Only `process` and `rendered` load without matplotlib.
"""
