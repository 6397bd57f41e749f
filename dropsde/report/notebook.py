"""Results that show their answer in a notebook, as `run` and `open_results` return them."""

import os
from html import escape

import xarray as xr

from dropsde.report.overview import Overview
from dropsde.results import netcdf
from dropsde.results.tree import scenario_of


class Results(xr.DataTree):
    """A DataTree that a notebook shows with the answer and the verdicts above the data."""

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


def with_answer(results: xr.DataTree) -> Results:
    """Return the same tree as `Results`. The arrays are shared, not copied."""
    return Results.from_dict(results.to_dict())


def open_results(folder: str | os.PathLike[str]) -> xr.DataTree:
    """Return the results stored in `folder`, read into memory so that no file stays open."""
    return with_answer(netcdf.open_results(folder))
