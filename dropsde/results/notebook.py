"""Results as a notebook shows them."""

from html import escape

import xarray as xr

from dropsde.results.overview import Overview


class Results(xr.DataTree):
    """A plain DataTree, shown with the answer and the verdicts above it."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        # A baseline, or a selection of replicas or snapshots, is not what the verdicts are about.
        if "scenario" not in self.attrs or not {"replica", "snapshot"} <= self.dims.keys():
            return super()._repr_html_()
        overview = Overview(self)
        lines = [*overview.answer, overview.method, overview.checks, *map(str, overview.doubts)]
        return "".join(f"<p>{escape(line)}</p>" for line in lines) + super()._repr_html_()
