"""Means over replicas, with bootstrap intervals."""

import math
from functools import cache

import numpy as np
import xarray as xr
from scipy import special

CONFIDENCE = 0.95
_RESAMPLES = 2000
# Resampled means stay within the range of the values, which for fewer is itself too narrow.
# These get Student's interval.
_FEWEST_TO_RESAMPLE = 6
_VALUES_AT_ONCE = 2**22


def healthy(runs: xr.Dataset, name: str) -> xr.DataArray:
    """A variable with diverged replicas blanked from their start."""
    return runs[name].where(~runs["diverged"])


def final(values: xr.DataArray) -> xr.DataArray:
    """The values at each cell's own last snapshot."""
    return values.isel(snapshot=values["time"].count("snapshot") - 1)


def interval(values: xr.DataArray) -> xr.Dataset:
    """`mean`, `low` and `high` over the replicas that are not NaN."""
    parts = xr.apply_ufunc(
        bootstrap, values, input_core_dims=[["replica"]], output_core_dims=[[], [], []]
    )
    return xr.Dataset(dict(zip(("mean", "low", "high"), parts, strict=True)))


def bootstrap(values: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean over the last axis and its percentile interval, which needs two values.

    Plain percentiles are too narrow for a handful of replicas. They are widened to the quantile
    of Student's t (Hesterberg's expanded interval).
    """
    columns = values.reshape(-1, values.shape[-1]).astype(float)
    valid = np.isfinite(columns)
    counts = valid.sum(-1)
    estimates = np.full((3, len(columns)), np.nan)
    for count in np.unique(counts[counts > 0]).tolist():
        chosen = np.flatnonzero(counts == count)
        for some in np.array_split(chosen, math.ceil(len(chosen) * _RESAMPLES / _VALUES_AT_ONCE)):
            samples = columns[some][valid[some]].reshape(-1, count)
            estimates[0, some] = samples.mean(-1)
            if count > 1:
                estimates[1:, some] = _ends(samples)
    return tuple(estimates.reshape(3, *values.shape[:-1]))


def _ends(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, mean = samples.shape[-1], samples.mean(-1)
    student = -special.stdtrit(count - 1, (1 - CONFIDENCE) / 2)
    if count < _FEWEST_TO_RESAMPLE:
        half_width = student * samples.std(-1, ddof=1) / math.sqrt(count)
        return mean - half_width, mean + half_width
    tail = int(_RESAMPLES * special.ndtr(-student * math.sqrt(count / (count - 1))))
    means = np.sort(samples @ _resampling(count), axis=-1)
    return np.minimum(means[:, tail], mean), np.maximum(means[:, -1 - tail], mean)


@cache
def _resampling(count: int) -> np.ndarray:
    """(value, resample) weights. They are fixed, so that the same results give the same table."""
    draws = np.random.default_rng(count).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    return draws.T / count
