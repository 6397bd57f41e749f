"""Does the noise beat training without it, even when that stops at its best test error?

    change = the run's final test RMSE - the least test RMSE of the noiseless baseline

The baseline's best snapshot is picked on the test set, which favours it.
"""

import xarray as xr

from dropsde.analysis.base import Analysis, Outcomes, at_cell, finding, where_least
from dropsde.results.statistics import Estimate, final, healthy, interval, named, student_interval
from dropsde.results.tree import scenario_of
from dropsde.results.verdicts import Mark, Verdict


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    """Estimate the `change` in each cell, and quote the cell in which it is lowest."""
    if "test_rmse" not in results.data_vars or "noiseless" not in results.children:
        return None
    noisy = final(healthy(results.to_dataset(), "test_rmse"))
    noiseless = healthy(results["noiseless"].to_dataset(), "test_rmse")
    best = noiseless.min("snapshot")
    change = interval(noisy - best)
    if change["mean"].isnull().all():
        return None
    estimates = named(
        test_rmse=interval(noisy),
        last_iterate=interval(final(noiseless)),
        best_iterate=interval(best),
        change=change,
    )
    # The quoted cell is picked for being the best, so its interval must hold for all cells at once.
    at = where_least(change["mean"])
    lowest = Estimate.at(student_interval(noisy - best, change["mean"].size), at)
    if where := at_cell(scenario_of(results), at):
        where += ", its best cell"
    text = (
        f"The noise {'beats' if lowest.high < 0 else 'does not clearly beat'} training without it "
        f"that stops at its best moment: the final test RMSE differs by {lowest}{where}."
    )
    return finding(estimates, Verdict(Mark.FINDING, "Early stopping", text))


ANALYSIS = Analysis(judge)
