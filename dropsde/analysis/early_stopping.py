"""Does the noise beat training without it, even when that stops at its best test error?"""

import xarray as xr

from dropsde.analysis.finding import Analysis, Outcomes, finding, named, place, where_least
from dropsde.results.statistics import final, healthy, interval
from dropsde.runner.plan import Plan


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    """The best iterate is picked on the test set, which favours it, and among the snapshots."""
    if "test_rmse" not in results.data_vars or "noiseless" not in results.children:
        return None
    noisy = final(healthy(results.to_dataset(), "test_rmse"))
    plain = healthy(results["noiseless"].to_dataset(), "test_rmse")
    best = plain.min("snapshot")
    change = interval(noisy - best)
    if change["mean"].isnull().all():
        return None
    estimates = named(
        test_rmse=interval(noisy),
        last_iterate=interval(final(plain)),
        best_iterate=interval(best),
        change=change,
    )
    at = where_least(change["mean"])
    mean, low, high = (float(change[part][at]) for part in ("mean", "low", "high"))
    outcome = "beats" if high < 0 else "does not clearly beat"
    verdict = (
        f"The noise {outcome} the best noiseless iterate: test RMSE changes by {mean:+.4f} "
        f"({low:+.4f} to {high:+.4f}){place(plan.scenario, at)}, its best showing."
    )
    return finding(estimates, "Early stopping", "note", verdict)


ANALYSIS = Analysis(judge)
