"""Does the noise beat training without it, even when that stops at its best test error?"""

import xarray as xr

from dropsde.analysis.finding import Analysis, Outcomes, finding, place, where_least
from dropsde.results.statistics import Estimate, final, healthy, interval, named, student_interval
from dropsde.results.tree import FINDING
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
    # The best cell is picked for being so, which its interval must allow for.
    at, picked = where_least(change["mean"]), student_interval(noisy - best, change["mean"].size)
    gain, where = Estimate.at(picked, at), place(plan.scenario, at)
    verdict = (
        f"The noise {'beats' if gain.high < 0 else 'does not clearly beat'} training without it "
        f"that stops at its best moment: the final test RMSE differs by {gain}"
        f"{where}{', its best cell' if where else ''}."
    )
    return finding(estimates, "Early stopping", FINDING, verdict)


ANALYSIS = Analysis(judge)
