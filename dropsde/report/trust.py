"""How far to trust a run: its verdicts, and the few sentences that sum them up."""

from collections import Counter
from collections.abc import Sequence

import xarray as xr

from dropsde.report import answer
from dropsde.report.answer import Wording
from dropsde.results.headline import Headline
from dropsde.results.statistics import mostly_diverged
from dropsde.results.tails import snapshots_in_tail, still_changing
from dropsde.results.tree import findings_of, scenario_of
from dropsde.results.verdicts import Mark, Verdict
from dropsde.wording import capitalised, counted, listed, tail_in_words

# With fewer, a tail mean scatters nearly as widely as one snapshot does.
_ENOUGH_SNAPSHOTS = 8
# How the summary says that checks came out with each mark, after their number.
_OUTCOMES = {
    Mark.OK: "passed",
    Mark.WARNING: "gave a warning",
    Mark.DIFFERS: "found that theory differs",
    Mark.CANNOT_TELL: "could not tell",
    Mark.CRASHED: "crashed",
}


def stored_verdicts(results: xr.DataTree) -> list[Verdict]:
    """List the problems, then the analyses, then the baselines that are declined or flagged."""
    problems = results.attrs.get("problems", "").splitlines()
    verdicts = [Verdict(Mark.PROBLEM, "Run", problem) for problem in problems]
    verdicts += [Verdict.of(analysis.attrs) for analysis in findings_of(results).values()]
    for name, group in results.children.items():
        if reason := group.attrs.get("declined"):
            verdicts.append(Verdict(Mark.NOTE, f"The {name} baseline", reason))
        if reason := group.attrs.get("flags"):
            verdicts.append(Verdict(Mark.NOT_JUDGED, f"The {name} baseline in some cells", reason))
    return verdicts


def on_lost_replicas(headline: Headline) -> list[Verdict]:
    """Warn if some means are missing, or rest on fewer replicas than were run."""
    results = headline.results
    has_no_mean, replicas = mostly_diverged(results.to_dataset()), results.sizes["replica"]
    sentences = []
    if cells := int(has_no_mean.sum()):
        where = _in_cells(cells, has_no_mean.size)
        sentences.append(f"There is no mean{where}, because most replicas diverged.")
    for name, cells, fewest in headline.shortfalls:
        subject = capitalised(Wording.of(results, name).name)
        left = f"{'as few as ' if cells > 1 else ''}{fewest:,} of {replicas:,} replicas"
        where = _in_cells(cells, has_no_mean.size)
        sentences.append(f"{subject} is not always a number{where}, which leaves {left}.")
    return [Verdict(Mark.WARNING, "Lost replicas", " ".join(sentences))] if sentences else []


def on_misses(headline: Headline) -> list[Verdict]:
    """Return a verdict for each quantity that the prediction misses within its range."""
    verdicts = []
    for accuracy in headline.accuracies:
        if accuracy.missed:
            text = answer.of_miss(accuracy, Wording.of(headline.results, accuracy.quantity))
            verdicts.append(Verdict(Mark.DIFFERS, "Prediction", text))
    return verdicts


def summary(headline: Headline, verdicts: Sequence[Verdict]) -> str:
    """Say what diverged, whether training has settled, what the means rest on, and the checks."""
    results = headline.results
    sentences = [_divergence(results), _settling(results), _basis(headline), _checks(verdicts)]
    if problems := sum(verdict.mark == Mark.PROBLEM for verdict in verdicts):
        sentences.append(f"The run had {counted(problems, 'problem')}.")
    return " ".join(filter(None, sentences))


def _divergence(results: xr.DataTree) -> str:
    diverged = results.dataset["diverged"]
    if not (count := int(diverged.sum())):
        return ""
    text = f"{count:,} of {counted(diverged.size, 'replica')} diverged."
    return f"Over all cells, {text}" if diverged.size > diverged.sizes["replica"] else text


def _settling(results: xr.DataTree) -> str:
    analysis, changing = findings_of(results).get("settled"), len(still_changing(results))
    cells = results.dataset["diverged"].size // results.sizes["replica"]
    if not changing:
        return _by_the_analysis(analysis, 0)
    where = _in_cells(changing, cells)
    text = f"A schedule changes until the end{where}, so training cannot settle there."
    return text if changing == cells else f"{_by_the_analysis(analysis, changing)} {text}"


def _by_the_analysis(analysis: xr.Dataset | None, not_judged: int) -> str:
    """Say whether training has settled, apart from so many cells that are `not_judged`."""
    if analysis is None:
        return "Whether training has settled was not checked."
    if "settled" not in analysis:
        return "It is not known whether training has settled."
    settled = analysis["settled"]
    moving, unknown = int((settled == 0).sum()), int(settled.isnull().sum()) - not_judged
    if moving:
        text = f"Training has not settled{_in_cells(moving, settled.size)}"
        if unknown:
            text += f", and may not have in {counted(unknown, 'other')}"
        return f"{text}, so a longer run would give other values."
    if unknown:
        return f"It is not known whether training has settled{_in_cells(unknown, settled.size)}."
    return f"Training has settled{_in_cells(settled.size - not_judged, settled.size)}."


def _basis(headline: Headline) -> str:
    """Count the replicas, and the snapshots in the tail if those are few."""
    runs = headline.results.to_dataset()
    replicas = runs.sizes["replica"]
    subject = "Each cell" if runs["diverged"].size > replicas else "The run"
    text = f"{subject} has {replicas:,} replicas." if replicas > 1 else f"{subject} has 1 replica."
    snapshots = int(snapshots_in_tail(runs, headline.start).min())
    if snapshots < _ENOUGH_SNAPSHOTS:
        remedy, cells = "raise record.points", scenario_of(headline.results).cells.values()
        # Under log spacing, more points go mostly to the start of the run.
        if any(cell.record.spacing == "log" for cell in cells):
            remedy += ", or set record.spacing: linear"
        text += (
            f" The means rest on only {counted(snapshots, 'snapshot')} in "
            f"{tail_in_words(headline.start)}; {remedy}."
        )
    return text


def _checks(verdicts: Sequence[Verdict]) -> str:
    marks = Counter(verdict.mark for verdict in verdicts)
    outcomes = [f"{marks[mark]:,} {outcome}" for mark, outcome in _OUTCOMES.items() if marks[mark]]
    if not outcomes:
        return ""
    if marks[Mark.OK] and len(outcomes) == 1:
        outcomes.append("none failed")
    return f"Of the checks on numerics and theory, {listed(outcomes, most=len(outcomes))}."


def _in_cells(count: int, cells: int) -> str:
    return f" in {count:,} of {cells:,} cells" if cells > 1 else ""
