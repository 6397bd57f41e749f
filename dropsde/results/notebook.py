"""Results as a notebook shows them."""

from html import escape

import xarray as xr

from dropsde.results.tree import verdicts_of


class Results(xr.DataTree):
    """A plain DataTree, shown with its verdicts above it."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        items = "".join(
            f"<li><b>{escape(each.title)}</b> ({each.mark}): {escape(each.text)}</li>"
            for each in verdicts_of(self)
        )
        return f"<ul>{items}</ul>{super()._repr_html_()}"
