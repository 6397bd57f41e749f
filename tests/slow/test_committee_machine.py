"""The bundled soft committee machine finds the known best keep rate."""

import numpy as np

import dropsde
from dropsde.models.network.figures import best_rate
from dropsde.scenario.loading import BUNDLED_FOLDER
from tests.helpers import last


def test_the_simulation_follows_the_equations_to_the_known_best_keep_rate():
    smaller = {"replicas": 32, "noise.p": np.linspace(0.15, 0.45, 7), "analyses": []}
    scenario = dropsde.load(BUNDLED_FOLDER / "committee_machine.yaml", smaller)
    results = dropsde.run(scenario.override({"baselines": ["predicted"]}), quiet=True)
    measured, predicted = last(results["loss"]), last(results["predicted/loss"])
    np.testing.assert_allclose(measured.mean("replica"), predicted.mean("replica"), 0.03)
    rates = 1 - results["p"].values
    assert abs(best_rate(rates, predicted.values).mean - 0.688) < 0.002
    assert abs(best_rate(rates, measured.values).mean - 0.69) < 0.03
    assert "keep_rate" in dropsde.plot(results, ["keep_rate"])
