import numpy as np
import pytest

import dropsde
from dropsde.engines.batch import Batch
from dropsde.scenario.loading import parse
from dropsde.scenario.runnable import check_runnable
from dropsde.scenario.timeline import Timeline
from tests.helpers import BERNOULLI, DESCENT, FLOW, OU, scenario, student

CASES = {
    "ou": {},
    "Fresh": {"noise": BERNOULLI, "dynamics": DESCENT},
    "slow": {"noise.gamma": 0.01},
}


def test_a_block_of_another_kind_replaces_and_one_of_the_same_kind_merges():
    cells = scenario(cases={"a": {"noise": BERNOULLI}, "b": {"noise": {"sigma": 2}}}).cells
    assert cells[0,].noise.kind == "bernoulli"
    assert (cells[1,].noise.gamma, cells[1,].noise.sigma) == (1, 2)


def test_the_sweep_overrides_a_case_and_a_case_without_the_key_is_repeated():
    cells = scenario(cases=CASES, sweep={"noise.gamma": [2, 3]}).cells
    assert [cells[k, 2].noise.gamma for k in (0, 1)] == [2, 3]
    assert cells[0, 1] == cells[1, 1]


def test_an_override_beats_the_file_and_the_cases_that_have_the_key():
    cells = scenario(cases=CASES).override({"noise.gamma": 7, "dynamics.steps": 3}).cells
    assert [cells[k,].noise.gamma for k in (0, 2)] == [7, 7]
    assert cells[1,].dynamics.steps == 3


@pytest.mark.parametrize(
    ("value", "labels"),
    [
        (5, (5,)),
        ([5, 6], (5, 6)),
        ({"from": 0.01, "to": 1, "points": 3, "spacing": "log"}, (0.01, 0.1, 1)),
    ],
)
def test_an_override_of_a_swept_key_replaces_the_axis(value, labels):
    swept = scenario(sweep={"noise.gamma": [1, 2]})
    assert swept.override({"noise.gamma": value}).axes[0].labels == labels


def test_an_override_that_no_cell_has_is_refused():
    with pytest.raises(dropsde.InputError, match=r"noise\.sigmaa: unknown key"):
        scenario(cases=CASES).override({"noise.sigmaa": 1})


def test_setting_one_alternative_drops_the_other():
    assert scenario().override({"model.teacher.units": 4}).model.teacher.angles is None


def test_a_swept_key_need_not_be_given_twice():
    swept = scenario(noise={"kind": "ou", "sigma": 1}, sweep={"noise": {"gamma": np.array([1, 2])}})
    assert [cell.noise.gamma for cell in swept.cells.values()] == [1, 2]


def test_axes_take_their_last_name_unless_it_collides():
    sweep = {
        "noise.gamma": [1],
        "model.dim": [2],
        "model.kind": ["student_teacher"],
        "noise.kind": ["OU"],
    }
    names = [axis.name for axis in scenario(sweep=sweep).axes]
    assert names == ["gamma", "model_dim", "model_kind", "noise_kind"]


def test_the_resolved_text_gives_the_same_cells():
    sweep = {"model.samples": [None, 20], "model.beta": [1, "sqrt_n"]}
    original = scenario(cases=CASES, sweep=sweep).override({"noise.sigma": 0.1})
    assert parse(original.to_yaml(), "", {}).cells == original.cells


@pytest.mark.parametrize(("dt", "duration", "steps"), [(0.1, 1, 10), (0.01, 0.07, 7), (0.3, 1, 4)])
def test_dt_shrinks_to_divide_the_duration(dt, duration, steps):
    assert (
        Timeline.of(scenario(dynamics=FLOW | {"dt": dt, "duration": duration}), None).steps == steps
    )


@pytest.mark.parametrize(("gamma", "substeps"), [(10, 1), (10.1, 2), (100, 10)])
def test_fast_noise_takes_substeps_and_keeps_the_snapshot_times(gamma, substeps):
    fast = Timeline.of(scenario(noise=OU | {"gamma": gamma}), None)
    assert fast.steps == 40 * substeps
    assert fast.times == Timeline.of(scenario(), None).times


@pytest.mark.parametrize(
    ("record", "snapshots"),
    [
        ({"points": 2}, (0, 100)),
        ({"points": 4}, (0, 1, 10, 100)),
        ({"points": 3, "spacing": "linear"}, (0, 50, 100)),
        ({"points": 500, "spacing": "linear"}, tuple(range(101))),
    ],
)
def test_snapshots_are_whole_steps_with_both_ends(record, snapshots):
    assert (
        Timeline.of(scenario(dynamics=DESCENT | {"steps": 100}, record=record), None).snapshots
        == snapshots
    )


def test_decay_counts_in_the_unit_of_the_runs_length():
    descent = {
        "kind": "descent",
        "lr": 1,
        "epochs": 3,
        "batch_size": 4,
        "decay": {"factor": 0.1, "every": 2},
    }
    timeline = Timeline.of(scenario(model=student(samples=10), dynamics=descent), 10)
    assert timeline.steps == 9
    assert [timeline.step_factors(step) for step in (0, 5, 6, 8)] == [1, 1, 0.1, 0.1]


def test_a_block_override_sets_each_of_its_keys():
    swept = scenario(cases=CASES, sweep={"noise.gamma": [1, 2], "noise.sigma": [1, 2]})
    changed = swept.override({"noise": {"gamma": [3, 4], "sigma": 0.1}})
    assert [axis.labels for axis in changed.axes[:2]] == [(3, 4), (0.1,)]
    assert scenario().override({"noise": BERNOULLI}).noise == scenario(noise=BERNOULLI).noise


@pytest.mark.parametrize(
    ("sweep", "changes"),
    [
        ({"noise": [OU, BERNOULLI]}, {"noise.sigma": 1}),
        ({"model.teacher.units": [1, 2]}, {"model.teacher.angles": [0]}),
    ],
)
def test_an_override_that_the_sweep_would_undo_is_refused(sweep, changes):
    with pytest.raises(dropsde.InputError, match="would undo this"):
        scenario(sweep=sweep).override(changes)
    assert not scenario(sweep=sweep).override({f"sweep.{next(iter(sweep))}": None} | changes).axes


def test_a_range_over_whole_numbers_is_rounded():
    widths = {"from": 10, "to": 100, "points": 3, "spacing": "log"}
    assert scenario(sweep={"model.width": widths}).axes[0].labels == (10, 32, 100)


def test_a_copy_with_other_settings_runs_those_settings():
    copy = scenario().model_copy(update={"seed": 5})
    losses = (dropsde.run(each, quiet=True)["loss"] for each in (copy, scenario(seed=5)))
    assert np.array_equal(*losses)


@pytest.mark.parametrize(
    "dynamics", [{"kind": "flow", "dt": 1, "rate": 0.1}, {"kind": "descent", "lr": 0.1}]
)
def test_a_duration_in_slow_time_scales_with_the_variance(dynamics):
    swept = scenario(dynamics=dynamics | {"slow_duration": 2}, sweep={"noise.sigma": [0.5, 1]})
    assert [Timeline.of(cell, None).duration for cell in swept.cells.values()] == [80, 20]


def test_what_only_the_cases_give_does_not_leak_between_them():
    cases = {"a": {"model": student(mirrored=True)}, "b": {"model": student()}}
    original = dropsde.Scenario(dynamics=FLOW, cases=cases)
    for copy in (parse(original.to_yaml(), "", {}), original.override({"seed": 0})):
        assert [cell.model.mirrored for cell in copy.cells.values()] == [True, False]


def test_the_step_warms_up_and_then_decays():
    batch = Batch(
        [scenario(dynamics=DESCENT | {"lr": 1, "warmup": 4, "decay": {"factor": 0.5, "every": 5}})],
        [0],
    )
    assert batch.take(batch.start(), 6).step_sizes.tolist() == [[0.25, 0.5, 0.75, 1, 1, 0.5]]


def test_an_extra_noise_is_switched_off_by_its_kind():
    labels = {"kind": "gaussian", "sigma": 1, "at": "labels", "acts": "add", "until": 3}
    noisy = scenario(extra_noise={"labels": labels})
    for change in (
        {"extra_noise.labels.kind": "None"},
        {"cases.a.extra_noise.labels.kind": "none"},
    ):
        check_runnable(quiet := noisy.override(change))
        assert [cell.extra_noise.labels.kind for cell in quiet.cells.values()] == ["none"]
