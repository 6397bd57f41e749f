import pytest

from dropsde.engines.sde import DropoutSDE
from dropsde.noise.laws import GaussianProcess
from tests.helpers import BERNOULLI, FLOW, NOISES, run


@pytest.mark.parametrize("method", ["euler", "heun"])
def test_every_ou_flow_is_checked_against_torchsde(method):
    cases = {"ou": {}, "fresh": {"noise": BERNOULLI}}
    found = run(analyses=["torchsde"], dynamics=FLOW | {"method": method}, cases=cases)[
        "analysis/torchsde"
    ]
    assert found.attrs["status"] == "pass"
    assert found["deviation"].sel(case="ou") < 1e-12
    assert found["deviation"].sel(case="fresh").isnull()


def test_the_torchsde_check_notices_another_path(monkeypatch):
    drift = DropoutSDE.f
    monkeypatch.setattr(DropoutSDE, "f", lambda sde, t, y: 1.01 * drift(sde, t, y))
    assert run(analyses=["torchsde"])["analysis/torchsde"].attrs["status"] == "warn"


def test_the_noise_check_passes_each_noise_and_notices_a_wrong_one(monkeypatch):
    cases = {noise["kind"]: {"noise": noise} for noise in NOISES}
    assert run(analyses=["noise"], cases=cases)["analysis/noise"].attrs["status"] == "pass"
    exact = GaussianProcess.coefficients
    monkeypatch.setattr(GaussianProcess, "coefficients", lambda noise, dt: exact(noise, 2 * dt))
    assert run(analyses=["noise"])["analysis/noise"].attrs["status"] == "warn"
