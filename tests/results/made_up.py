"""Results with planted values, made without a simulation."""

import numpy as np
import xarray as xr

from dropsde.report.notebook import Results
from tests.helpers import scenario

TIMES = np.linspace(0, 2, 5)
LABELS = {"norm_spread": "spread of norms", "regularizer": "regularizer $R$", "loss": "loss $L$"}


def group(settings, values, diverged=False, **further):
    """Every quantity stays at `values` (cell..., replica), unless `further` gives it others."""
    dims = [*(axis.name for axis in settings.axes), "replica"]
    variables = {"diverged": (dims, np.broadcast_to(diverged, values.shape))}
    if "flagged" in further:
        variables["flagged"] = dims, np.broadcast_to(further.pop("flagged"), values.shape) * 1.0
    for name, label in LABELS.items():
        series = further.get(name, values)[..., None].repeat(len(TIMES), -1)
        variables[name] = [*dims, "snapshot"], series, {"long_name": label}
    labels = {axis.name: list(axis.labels) for axis in settings.axes}
    return xr.Dataset(
        variables, labels | {"replica": range(values.shape[-1]), "time": ("snapshot", TIMES)}
    )


def made_up(values, diverged=False, baselines=None, **keys):
    """Return a student's results. A baseline is given by the arguments of `group`."""
    settings = scenario(replicas=values.shape[-1], **keys)
    root = group(settings, values, diverged).assign_attrs(scenario=settings.to_yaml(), problems="")
    others = {name: group(settings, **parts) for name, parts in (baselines or {}).items()}
    return Results.from_dict({"/": root, **others})
