"""Random scenarios run and can be reproduced, or are refused in plain words."""

import re

import xarray as xr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dropsde
from dropsde.registry import BASELINES
from tests.test_properties import SMALL

LEVEL = st.sampled_from([1e-6, 0.05, 0.5, 30])
CHANCE = st.sampled_from([0, 0.3, 0.99])


def block(kind, optional=None, **required):
    return st.fixed_dictionaries({"kind": st.just(kind)} | required, optional=optional)


TARGET = st.one_of(
    st.fixed_dictionaries({"shape": st.tuples(SMALL, SMALL), "rank": st.just(1)}),
    st.sampled_from([{"matrix": [[0, 0]]}, {"matrix": [[1, 2], [3, 4]]}]),
)
MODELS = st.one_of(
    block(
        "student_teacher",
        {"dim": SMALL, "samples": SMALL, "mirrored": st.booleans(), "beta": LEVEL},
        width=SMALL,
    ),
    block("matrix_sensing", {"samples": SMALL}, width=SMALL, target=TARGET),
    block("matrix_completion", {"samples": SMALL}, width=SMALL, target=TARGET),
    block("linear", {"width": SMALL, "bias": st.booleans()}, samples=SMALL, test_samples=SMALL),
    block(
        "mlp",
        {"depth": SMALL, "activation": st.sampled_from(["tanh", "linear"])},
        width=SMALL,
        samples=SMALL,
        test_samples=SMALL,
    ),
)
NOISES = st.one_of(
    block("none"),
    block("bernoulli", {"per": st.sampled_from(["batch", "example"])}, p=CHANCE),
    block("gaussian", sigma=LEVEL),
    block("ou", gamma=LEVEL, sigma=st.just(0) | LEVEL),
    block("telegraph", gamma=LEVEL, p=CHANCE),
)
DYNAMICS = st.one_of(
    block(
        "flow",
        {"method": st.just("heun"), "rate": LEVEL},
        dt=st.sampled_from([0.05, 9]),
        duration=st.just(0.3),
    ),
    block("descent", {"batch_size": SMALL, "max_norm": LEVEL}, lr=LEVEL, steps=st.integers(1, 9)),
)
SCENARIOS = st.fixed_dictionaries(
    {
        "model": MODELS,
        "noise": NOISES,
        "dynamics": DYNAMICS,
        "replicas": st.integers(1, 3),
        "device": st.just("cpu"),
    },
    optional={
        "record": st.fixed_dictionaries({"points": st.integers(2, 5), "weights": st.booleans()}),
        "baselines": st.lists(st.sampled_from(list(BASELINES)), max_size=2),
        "engine": st.sampled_from(["fused", "torch"]),
        "sweep": st.sampled_from([{"model.width": [2, 4]}, {"seed": [3, 1]}]),
        "cases": st.dictionaries(
            st.sampled_from(["a", "$b", "=c"]),
            st.fixed_dictionaries({}, optional={"model": MODELS, "noise": NOISES}),
            max_size=2,
        ),
    },
)

# The drawn values that may not fit the rest of a scenario.
EXPECTED_REFUSALS = (
    r"noise\.per: the population loss has no examples|mirrored units come in pairs|fused cannot run"
)


def refusal_of(document, folder):
    """Run a scenario and check its folder. Return why it is refused, or None if it ran."""
    try:
        results = dropsde.run(document, folder, figures=False)
    except dropsde.InputError as error:
        return str(error)
    again = dropsde.run(dropsde.load(folder / "scenario.yaml", {"analyses": []}), quiet=True)
    assert "failed" not in results.attrs["problems"]
    assert "Could not be computed" not in (folder / "report.html").read_text(encoding="utf-8")
    xr.testing.assert_equal(again.to_dataset(), results.to_dataset())
    assert dropsde.plot(results)
    return None


def test_most_scenarios_run_and_their_resolved_text_reproduces_them(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("dropsde.runner.baselines.slow_flow._DESCENT_STEPS", 250)
    monkeypatch.setattr("dropsde.theory.manifold.path._MAX_EVALUATIONS", 20)
    outcomes = []

    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    @given(SCENARIOS)
    def try_scenario(document):
        outcomes.append(refusal := refusal_of(document, tmp_path_factory.mktemp("run")))
        if refusal:
            assert len(refusal) < 300
            assert re.search(EXPECTED_REFUSALS, refusal)

    try_scenario()
    assert outcomes.count(None) > len(outcomes) / 2
