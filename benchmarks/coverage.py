"""How often a 95% interval over eight replicas holds the mean of thousands, in the main job."""

import numpy as np
import xarray as xr

import dropsde
from benchmarks.main_job import ROOT
from benchmarks.measure import is_quick
from dropsde.results.headline import Headline
from dropsde.results.statistics import interval
from dropsde.results.tree import measurement_of

GROUP = 8


def main() -> None:
    groups = 2 if is_quick(__doc__) else 400
    changes = {"replicas": GROUP * groups, "noise.gamma": [0.01, 0.1, 1], "noise.sigma": 0.5}
    changes |= {"baselines": [], "analyses": []}
    results = dropsde.run(
        dropsde.load(ROOT / "scenarios/student_teacher.yaml", changes), quiet=True
    )
    print(f"Per cent of {groups} intervals that cover, at gamma {changes['noise.gamma']}")
    for quantity in Headline(results).quantities:
        values = quantity.values.values.reshape(-1, groups, GROUP)
        grouped = xr.DataArray(values, dims=("cell", "group", "replica"))
        ends = interval(grouped, measurement_of(results, quantity.name).log_scale)
        truth = values.mean((1, 2))[:, None]
        covers = (ends["low"].values < truth) & (truth < ends["high"].values)
        print(f"  {quantity.name:<16}", np.round(100 * covers.mean(-1), 1))


if __name__ == "__main__":
    main()
