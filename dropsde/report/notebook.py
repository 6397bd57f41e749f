"""Results as a notebook shows them."""

from html import escape

import xarray as xr

from dropsde.report.overview import Overview
from dropsde.results.tree import scenario_of


class Results(xr.DataTree):
    """A plain DataTree, shown with the answer and the verdicts above it."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        # A baseline, or a selection of replicas or snapshots, is not what the verdicts are about.
        if "scenario" not in self.attrs or not {"replica", "snapshot"} <= self.dims.keys():
            return super()._repr_html_()
        if any(axis.name not in self.coords for axis in scenario_of(self).axes):
            return super()._repr_html_()
        overview = Overview(self)
        lines = [*overview.paragraphs, overview.trust, *map(str, overview.doubts)]
        lines += [overview.checks, overview.method]
        text = "".join(f"<p>{escape(line)}</p>" for line in lines if line)
        return text + super()._repr_html_()
