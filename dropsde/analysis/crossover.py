"""Below which gamma do the weights follow the noise?

    felt = (E L(w, eta) - L) / vR,  over the last half of the run

It is +1 for noise that the weights cannot follow, and falls towards -1 as they do. The crossover
is the gamma at which it is 0. It is measured along a sweep of gamma, and predicted by
`theory.felt_ratio` from the curvatures at the runs' last weights. A setting is a group of cells
that differ only in gamma, and has one crossover.
"""

import math
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import xarray as xr

from dropsde.analysis.base import (
    Analysis,
    Experiments,
    Outcome,
    Outcomes,
    finding,
    for_each_run,
    of_cells,
    per_cell,
)
from dropsde.analysis.decision import lies_beyond
from dropsde.analysis.runs import FinishedRuns, is_sound, restored
from dropsde.noise.laws import MaskProcess
from dropsde.objectives.base import build_objective, main_sites
from dropsde.objectives.curvature import noise_spectrum
from dropsde.objectives.optional import HasOutputs, impurity_of
from dropsde.results.cells import Arrays
from dropsde.results.statistics import Estimate, healthy, named, spread_over
from dropsde.results.tails import tail_interval, time_average
from dropsde.results.tree import scenario_of
from dropsde.results.verdicts import Mark, Verdict
from dropsde.runner.baselines.theories import (
    MAX_VARIANCE,
    SLOW_MASK,
    STRONG_NOISE,
    first_doubt,
    response_of,
)
from dropsde.runner.job import Method, Simulate, Task, normalised
from dropsde.scenario import Cell, Scenario, support
from dropsde.scenario.sweep import Axis, Index
from dropsde.theory import felt_ratio
from dropsde.theory.crossing import fastest_possible, rise, slowest_possible
from dropsde.wording import capitalised, label_text

MAX_CELLS = 32
# Within its range, the predicted crossover must be right to this factor.
TOLERANCE = 1.5
# The gammas at which `felt` is predicted, and the edges of the bins of the modes' rates.
CURVE_GAMMAS = np.geomspace(1e-6, 1e4, 201)
_BINS = np.geomspace(1e-6, 1e4, 81)
# A model is costly if its parameters times its examples exceed this. It gets fewer sign vectors.
_COSTLY_WORK, _PROBES, _COSTLY_PROBES = 300_000, 64, 4
_LANCZOS_STEPS = 14
# Few values of noise leave less room: each allows this much variance, up to MAX_VARIANCE.
_VARIANCE_PER_VALUE = 1 / 160
_FEWEST_CORRELATION_TIMES = 20
_SHORT_RUN = f"the run lasts under {_FEWEST_CORRELATION_TIMES} correlation times at the crossover"
_NOT_ALONE = "it needs `noise` to be the only noise, and to be the same throughout the run"
_TITLE = "Crossover"
_IMPLEMENTS = (
    support.ANY_PROBLEM,
    support.ANY_PLACE,
    support.GAUSSIAN_OR_MASK,
    support.PLAIN_STEPS,
    support.STEP_SCHEDULE,
    support.MINIBATCHES,
    "criterion.* dynamics.method dynamics.momentum dynamics.nesterov dynamics.weight_decay",
)


def felt(runs: xr.Dataset, scenario: Scenario) -> xr.Dataset:
    """Return `felt` with its interval. It is NaN where `noise` is not the only noise throughout."""
    loss, noisy, penalty = (healthy(runs, name) for name in ("loss", "noisy_loss", "penalty"))
    scale = time_average(penalty).mean("replica")
    usable = (scale > 0) & (of_cells(scenario, _has_one_noise) == 1)
    return tail_interval((noisy - loss) / scale.where(usable))


def objection(cell: Cell) -> str | None:
    """Say why the crossover of a cell with correlated noise will not be predicted."""
    if not _has_crossover(cell):
        return _NOT_ALONE if _has_memory(cell) else None
    if reason := support.beyond_theory(cell, *_IMPLEMENTS):
        return reason
    objective = build_objective(cell, [0])
    if impurity := impurity_of(objective):
        return impurity
    if any(site.per_example for site in objective.sites):
        return "the theory is for noise that all examples share"
    return None


def doubt(cell: Cell) -> str | None:
    """Say why the predicted crossover of a cell will be flagged, as far as its settings tell."""
    if not _has_crossover(cell):
        return None
    objective = build_objective(cell, [0])
    sites = main_sites(objective)
    variance = cell.noise.variance * max((site.unit_variance for site in sites), default=1)
    values = sum(site.place.width for site in sites)
    has_no_outputs = not isinstance(objective, HasOutputs)
    return first_doubt(
        {
            STRONG_NOISE: variance > MAX_VARIANCE,
            "the noise is too strong for so few units": variance > _VARIANCE_PER_VALUE * values,
            SLOW_MASK: isinstance(cell.noise.process, MaskProcess),
            "added noise has no scale by which it is weak": any(site.adds for site in sites),
            "batch norm absorbs a part of the noise": objective.model.mixes_examples,
            "a plain loss has no outputs to linearize": has_no_outputs,
        }
    )


def _has_memory(cell: Cell) -> bool:
    """Tell whether `noise` acts in the loss, and forgets at a rate that could be the crossover."""
    noise = cell.noise
    return noise.decay_rate < np.inf and noise.variance > 0 and not noise.on_gradient


def _has_one_noise(cell: Cell) -> bool:
    return normalised(cell).has_one_noise


def _has_crossover(cell: Cell) -> bool:
    return _has_memory(cell) and _has_one_noise(cell)


def _gamma_axis(scenario: Scenario) -> Axis | None:
    return next(
        (axis for axis in scenario.axes if axis.key == "noise.gamma" and axis.isolates_its_key),
        None,
    )


def _settings(scenario: Scenario) -> dict[Index, list[Index]]:
    """Return each setting's cells, slowest noise first, by its index on the other axes."""
    gamma_axis = _gamma_axis(scenario)
    gammas = {at: c.noise.decay_rate for at, c in scenario.cells.items() if _has_crossover(c)}
    settings: dict[Index, list[Index]] = {}
    for at in sorted(gammas, key=gammas.__getitem__):
        setting = tuple(k for axis, k in zip(scenario.axes, at, strict=True) if axis != gamma_axis)
        settings.setdefault(setting, []).append(at)
    return settings


@dataclass(frozen=True)
class FeltSpectrum(Method):
    """Find the curvatures that the noise pushes on, at the last weights in `state`.

    It stores the `curvatures` of the Gauss-Newton matrix, and the `shares` of the noise's effect
    that lie in their modes, each as (job, replica, mode). `probes` vectors of signs stand for eta.
    """

    name = "felt spectrum"
    most_replicas = 2

    probes: int
    state: Arrays = field(compare=False)

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        paths = len(task.jobs), len(task.replicas)
        spectra = np.full((2, *paths, self.probes * _LANCZOS_STEPS), np.nan)
        for row, column in np.ndindex(paths):
            job, replica = task.jobs[row], task.replicas[column]
            state = cast(FeltSpectrum, job.method).state
            if replica < len(state["_weights"]) and np.isfinite(state["_weights"][replica]).all():
                cell = job.cell.but(precision="float64")
                objective = build_objective(cell, [replica], cell.device)
                weights, _ = restored(state, replica, objective)
                spectrum = noise_spectrum(objective, weights, self.probes, _LANCZOS_STEPS)
                spectra[:, row, column] = spectrum or np.nan
        return {"curvatures": spectra[0], "shares": spectra[1]}


def experiments(runs: FinishedRuns) -> Experiments:
    """Ask for the spectra of some cells, and note each setting's objection and doubt."""
    spectra = {}
    candidates = [at for at, job in runs.jobs.items() if _has_crossover(job.cell)]
    for at in spread_over(candidates, MAX_CELLS):
        job = runs.jobs[at]
        footprint = runs.plan.footprints[job]
        work = footprint.parameters * (footprint.timeline.examples_per_step or 1)
        probes, replicas = (_COSTLY_PROBES, 1) if work > _COSTLY_WORK else (_PROBES, 2)
        if not objection(job.cell) and (state := runs.last_state(at, most_replicas=replicas)):
            spectra[at] = job.by(FeltSpectrum(probes, state))
    caveats = {}
    for setting, cells in _settings(runs.plan.scenario).items():
        cell = runs.jobs[cells[0]].cell
        caveats[setting] = objection(cell), doubt(cell)
    return Experiments(spectra, caveats)


@dataclass(frozen=True)
class Crossover:
    """One setting's crossover, as it is measured and as it is predicted.

    The ends of `measured` are 0 and infinity on a side that the sweep does not bound. `curve` is
    the predicted `felt` at `CURVE_GAMMAS`, and NaN without a prediction.
    """

    measured: Estimate
    curve: np.ndarray
    objection: str | None = None
    doubt: str | None = None

    @property
    def predicted(self) -> float:
        return rise(CURVE_GAMMAS, self.curve)

    @property
    def is_empty(self) -> bool:
        """Whether there is neither a measurement nor a prediction."""
        return bool(np.isnan([*self.measured, *self.curve]).all())

    @property
    def is_missed(self) -> bool:
        """Whether an unflagged prediction lies beyond the tolerance of the measured interval."""
        _, low, high = self.measured
        if self.doubt or low > high:
            return False
        predicted = 0.0 if self._never_follows else self.predicted
        with np.errstate(divide="ignore", invalid="ignore"):
            ends = np.log(np.array([low, high]) / predicted)
        return bool(lies_beyond(ends[0], ends[1], math.log(TOLERANCE)))

    @property
    def measurement_in_words(self) -> str:
        """A clause on what the runs show."""
        mean, low, high = self.measured
        if low > high:
            return "`felt` changes its sign more than once, so there is no single crossover"
        if low > 0 and high < math.inf:
            if mean > 0:
                ends = f"{low:.2g} to {high:.2g}"
                return f"the weights follow the noise below a gamma of {mean:.2g} ({ends})"
            return f"the weights stop following the noise between gamma {low:.2g} and {high:.2g}"
        if low > 0:
            return f"the weights follow the noise at gamma {low:.2g}, so the crossover is higher"
        if high < math.inf:
            return (
                f"the weights do not follow the noise at gamma {high:.2g}, so the crossover is "
                "lower, if there is one"
            )
        if mean > 0 and math.isnan(low):
            return f"the weights follow the noise below a gamma of {mean:.2g}, with no interval"
        return "the run cannot tell below which gamma the weights follow the noise"

    @property
    def theory_in_words(self) -> str:
        """A sentence on what theory says. It never quotes a flagged number."""
        if np.isnan(self.curve).any():
            reason = "the run diverged, is unstable, or was left out of a large sweep"
            return f"The crossover is not predicted, because {self.objection or reason}."
        if self.doubt:
            return f"Theory is outside its range, because {self.doubt}."
        subject = "Theory misses that, and" if self.is_missed else "Theory"
        if math.isfinite(self.predicted):
            return f"{subject} puts the crossover at {self.predicted:.2g}."
        if self._never_follows:
            return f"{subject} predicts that the weights follow this noise at no gamma."
        return f"Theory gives no crossover up to a gamma of {CURVE_GAMMAS[-1]:g}."

    @property
    def _never_follows(self) -> bool:
        return bool((self.curve > 0).all())


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    """Return `felt` for each cell, and for each setting the crossover and what predicts it."""
    runs, scenario = results.to_dataset(), scenario_of(results)
    settings, gamma_axis = _settings(scenario), _gamma_axis(scenario)
    if not settings and any(map(_has_memory, scenario.cells.values())):
        text = f"Not measured, because {_NOT_ALONE}."
        return finding(xr.Dataset(), Verdict(Mark.NOT_JUDGED, _TITLE, text))
    ratio = felt(runs, scenario).where(of_cells(scenario, _has_crossover) == 1)
    if ratio["mean"].isnull().all():
        return None

    crossovers, spectra, sound = {}, {}, is_sound(runs).values
    for setting, cells in settings.items():
        examined = [(outcomes.by_label[at], sound[at]) for at in cells if at in outcomes.by_label]
        curve, spectra[setting] = _prediction(examined)
        declined, flag = outcomes.notes[setting]
        if np.isnan(curve).any():
            flag = None
        elif (
            rise(CURVE_GAMMAS, curve) * examined[0][0].timeline.duration < _FEWEST_CORRELATION_TIMES
        ):
            flag = flag or _SHORT_RUN
        crossovers[setting] = Crossover(_measured(ratio, scenario, cells), curve, declined, flag)

    def laid_out(values: list, *dims: str) -> xr.DataArray:
        return per_cell(scenario, dict(zip(settings, values, strict=True)), dims, gamma_axis)

    in_order = crossovers.values()
    estimates = named(felt=ratio).assign(
        measured=laid_out([crossover.measured.mean for crossover in in_order]),
        measured_low=laid_out([crossover.measured.low for crossover in in_order]),
        measured_high=laid_out([crossover.measured.high for crossover in in_order]),
        predicted=laid_out([crossover.predicted for crossover in in_order]),
        flagged=laid_out([crossover.doubt is not None for crossover in in_order]),
        felt_curve=laid_out([crossover.curve for crossover in in_order], "curve_gamma"),
        spectrum=laid_out(list(spectra.values()), "spectrum_rate"),
    )
    estimates = estimates.assign_coords(
        curve_gamma=CURVE_GAMMAS, spectrum_rate=np.sqrt(_BINS[1:] * _BINS[:-1])
    )
    return finding(estimates, _verdict(crossovers, scenario))


def _measured(ratio: xr.Dataset, scenario: Scenario, cells: list[Index]) -> Estimate:
    """Return one setting's crossover and its interval, from the mean and the ends of `felt`."""
    in_steps = not scenario.cells[cells[0]].dynamics.is_continuous
    cells = [at for at in cells if scenario.cells[at].noise.decay_rate > 0]
    gammas = np.array([scenario.cells[at].noise.decay_rate for at in cells])
    mean, low, high = (np.array([ratio[k].values[at] for at in cells]) for k in Estimate._fields)
    # Under descent, exp(gamma) - 1 plays the part that gamma has in a flow.
    rates = np.expm1(gammas.clip(max=50)) if in_steps else gammas
    ends = rise(rates, mean), slowest_possible(rates, high), fastest_possible(rates, low)
    return Estimate(*(np.log1p(ends) if in_steps else ends))


def _prediction(examined: list[tuple[Outcome, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Return a setting's predicted curve of `felt`, and its shares binned by their modes' rates.

    `examined` has each cell's spectrum, and which of its replicas are sound. A cell's curve holds
    best at the gamma under which its weights were trained, so the curves are blended linearly in
    log gamma.
    """
    gammas, curves, binned = [], [], []
    for outcome, sound in examined:
        is_finite = np.isfinite(outcome.arrays["shares"])
        usable = is_finite.all(1) & sound[: len(is_finite)]
        if usable.any():
            curve, shares = _prediction_from(outcome, usable)
            binned.append(shares)
            if np.isfinite(curve).all():
                gammas.append(max(outcome.job.cell.noise.decay_rate, CURVE_GAMMAS[0]))
                curves.append(curve)
    spectrum = sum((shares / len(binned) for shares in binned), np.zeros(len(_BINS) - 1))
    if not curves:
        return np.full(len(CURVE_GAMMAS), np.nan), spectrum
    blend = [np.interp(np.log(CURVE_GAMMAS), np.log(gammas), hat) for hat in np.eye(len(curves))]
    return (np.array(blend) * np.array(curves)).sum(0), spectrum


def _prediction_from(outcome: Outcome, replicas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the same two arrays for one cell, from the replicas that the mask picks."""
    cell, timeline = outcome.job.cell, outcome.timeline
    curvatures = outcome.arrays["curvatures"][replicas].ravel()
    shares = outcome.arrays["shares"][replicas].ravel() / replicas.sum()
    # The step size may have decayed by the last half of the run.
    late = timeline.first_step + np.linspace(timeline.steps // 2, timeline.steps - 1, 64).round()
    speed = cell.dynamics.speed * float(timeline.step_factors(late).mean())
    cell = cell.with_dynamics(**{cell.dynamics.speed_key: speed})
    # Weight decay stiffens every mode, but adds no force.
    stiffer = curvatures + (cell.dynamics.weight_decay or 0)
    response = response_of(cell, timeline.dt, CURVE_GAMMAS)
    curve = felt_ratio(stiffer, shares * curvatures / stiffer, response)
    return curve, np.histogram(cell.dynamics.drift_speed * stiffer, _BINS, weights=shares)[0]


def _verdict(crossovers: dict[Index, Crossover], scenario: Scenario) -> Verdict:
    """Quote one setting, and count the others. A miss comes first, then one within the range."""

    def rank(setting: Index) -> tuple[bool, bool, bool, int]:
        crossover = crossovers[setting]
        unknown = math.isnan(crossover.predicted) + math.isnan(crossover.measured.mean)
        return not crossover.is_missed, crossover.is_empty, bool(crossover.doubt), unknown

    setting, gamma_axis = min(crossovers, key=rank), _gamma_axis(scenario)
    quoted, axes = crossovers[setting], [axis for axis in scenario.axes if axis != gamma_axis]
    where = ", ".join(
        f"{axis.name}={label_text(axis.labels[k])}" for axis, k in zip(axes, setting, strict=True)
    )
    clause = f"at {where}, {quoted.measurement_in_words}" if where else quoted.measurement_in_words
    sentences = [f"{capitalised(clause)}.", quoted.theory_in_words]

    counts = []
    if missed := sum(crossover.is_missed for crossover in crossovers.values()):
        counts.append(f"misses in {missed}")
    if outside := sum(bool(crossover.doubt) for crossover in crossovers.values()):
        counts.append(f"is outside its range in {outside}")
    if counts and len(crossovers) > 1:
        sentences.append(f"Of {len(crossovers)} settings, theory {' and '.join(counts)}.")
    if gamma_axis is None or len(gamma_axis.labels) < 2:
        sentences.append("Sweep noise.gamma to measure the crossover.")
    mark = Mark.DIFFERS if missed else Mark.NOT_JUDGED if quoted.is_empty else Mark.FINDING
    return Verdict(mark, _TITLE, " ".join(sentences))


ANALYSIS = Analysis(judge, experiments, for_each_run(objection), for_each_run(doubt))
