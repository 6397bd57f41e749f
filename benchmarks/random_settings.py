"""Random small scenarios, from weak and fast noise to strong and slow, on which to test theory.

Each function draws one scenario. Times are drawn relative to `curvature`, a rough value of the
largest curvature at the minimum, so that the same ranges suit every model.
"""

import math

import numpy as np
import torch

import dropsde
from dropsde.runner.plan import Plan
from dropsde.runner.stability import stable_step

Random = np.random.Generator
MEMORYLESS, CORRELATED = ("gaussian", "bernoulli"), ("ou", "telegraph")
_MOST_STEPS = 6000


def log_uniform(random: Random, low: float, high: float) -> float:
    return float(np.exp(random.uniform(math.log(low), math.log(high))))


def pick(random: Random, *choices):
    return choices[random.integers(len(choices))]


def noise_of(kind: str, variance: float, gamma: float) -> dict:
    is_mask = kind in ("bernoulli", "telegraph")
    strength = {"p": variance / (1 + variance)} if is_mask else {"sigma": variance**0.5}
    return {"kind": kind} | strength | ({"gamma": gamma} if kind in CORRELATED else {})


def training(random: Random, model: dict, curvature: float, weakest: float) -> dict:
    """Draw a noise with at least the variance `weakest`, and descent or a flow."""
    kind = pick(random, "ou", "ou", "ou", "telegraph", *MEMORYLESS)
    variance = log_uniform(random, weakest, 0.3 if kind in CORRELATED else 1.2)
    length = log_uniform(random, 15, 1500)
    gamma = log_uniform(random, 0.3, 40) if kind == "telegraph" else log_uniform(random, 0.02, 10)
    # Sampled completion has no kernel for a flow, and would take most of the time.
    may_flow = not (model["kind"] == "matrix_completion" and "samples" in model)
    if kind in CORRELATED and random.random() < 0.6 and may_flow:
        # Heun's steps are small enough here for the run to be the flow.
        step = min(0.25, 0.4 / gamma)
        duration = min(length, _MOST_STEPS * step) / curvature
        dynamics = {"kind": "flow", "method": "heun", "dt": step / curvature, "duration": duration}
        return {"noise": noise_of(kind, variance, gamma * curvature), "dynamics": dynamics}
    step = log_uniform(random, 0.02, 0.7)
    steps = min(max(round(length / step), 80), _MOST_STEPS)
    dynamics = {"kind": "descent", "lr": step / curvature, "steps": steps}
    return {"noise": noise_of(kind, variance, gamma * step), "dynamics": dynamics}


def factorization_model(random: Random, largest_side: int) -> tuple[dict, float]:
    """Return sensing or completion from a random start, and its rough curvature."""
    rows, columns = random.integers(2, largest_side + 1, 2).tolist()
    rank = int(random.integers(1, min(rows, columns, 3) + 1))
    top = log_uniform(random, 0.5, 3)
    spectrum = [top, *(top * random.uniform(0.2, 1, rank - 1)).tolist()]
    width = int(random.integers(rank + 1, 13))
    initial_size = log_uniform(random, 0.1, 2)
    model = {
        "kind": pick(random, "matrix_sensing", "matrix_sensing", "matrix_completion"),
        "width": width,
        "target": {"shape": [rows, columns], "singular_values": spectrum},
        "init": {"std": initial_size * (top / (width + max(rows, columns))) ** 0.5},
    }
    curvature = 4 * top * max(1, initial_size**2)
    if model["kind"] == "matrix_completion":
        model["sampling"] = {"skew": pick(random, 0, 0.5)}
        curvature /= rows * columns * (1 - model["sampling"]["skew"])
    if random.random() < 0.35:
        model["samples"] = round(rows * columns * random.uniform(1.5, 5))
        model["label_noise"] = pick(random, 0, 0, 0.05 * top)
        curvature *= 2
    return model, curvature


def factorization(random: Random) -> dict:
    model, curvature = factorization_model(random, largest_side=5)
    return {"model": model} | training(random, model, curvature, weakest=0.005)


def student_model(random: Random) -> dict:
    return {
        "kind": "student_teacher",
        "width": pick(random, 24, 32, 48, 64),
        "dim": pick(random, 2, 2, 3),
        "teacher": {"units": int(random.integers(2, 6))},
        "init": {"std": log_uniform(random, 0.1, 0.4)},
    }


def student(random: Random) -> dict:
    kind, variance = (
        pick(random, "ou", "ou", "telegraph", *MEMORYLESS),
        log_uniform(random, 0.02, 1),
    )
    duration = log_uniform(random, 100, 1000)
    if kind in CORRELATED:
        dynamics = {"kind": "flow", "dt": 0.05, "duration": duration}
    else:
        lr = log_uniform(random, 0.05, 0.8)
        dynamics = {"kind": "descent", "lr": lr, "steps": round(duration / lr)}
    noise = noise_of(kind, variance, log_uniform(random, 0.003, 10))
    return {"model": student_model(random), "noise": noise, "dynamics": dynamics}


def equalization(random: Random) -> dict:
    model = student_model(random) | {"width": pick(random, 12, 24, 48)}
    gamma, variance = log_uniform(random, 0.03, 5), log_uniform(random, 0.01, 0.5)
    noise = noise_of(pick(random, "ou", *CORRELATED, *MEMORYLESS), variance, gamma)
    dynamics = {"kind": "flow", "dt": 0.1, "duration": 3000}
    return {"model": model, "noise": noise, "dynamics": dynamics}


def drift(random: Random) -> dict:
    """Draw a smooth model whose replicas share one start, on the manifold of minima or off it."""
    if random.random() < 0.7:
        model, curvature = _factors_near_a_minimum(random)
    else:
        model, curvature = _tanh_network(random)
    settings = training(random, model, curvature, weakest=0.002)
    if settings["dynamics"]["kind"] == "descent" and random.random() < 0.25:
        settings["dynamics"] |= {"momentum": 0.5, "lr": settings["dynamics"]["lr"] / 2}
    return {"model": model} | settings


def _factors_near_a_minimum(random: Random) -> tuple[dict, float]:
    rows, columns = random.integers(1, 4, 2).tolist()
    width = max(rows, columns) + int(random.integers(1, 4))
    u, v = (random.normal(size=(side, width)) / width**0.5 for side in (rows, columns))
    # Without a unit that each direction can rely on, the least curvature may be tiny.
    u, v = u / 2 + np.eye(rows, width), v / 2 + np.eye(columns, width)
    target = u @ v.T + pick(random, 0, 0.3) * random.normal(size=(rows, columns))
    model = {
        "kind": "matrix_sensing",
        "width": width,
        "target": {"matrix": target.tolist()},
        "init": {"u": u.tolist(), "v": v.tolist()},
    }
    return model, 2 * sum(np.linalg.norm(factor, 2) ** 2 for factor in (u, v))


def _tanh_network(random: Random) -> tuple[dict, float]:
    """Return one hidden layer on two examples, with the noise on its units or on its labels."""
    width = int(random.integers(3, 7))
    inputs = torch.tensor(np.eye(2) + 0.3 * random.normal(size=(2, 2)))
    start = torch.tensor(0.7 * random.normal(size=3 * width))

    def outputs(weights, eta):
        hidden = torch.tanh(inputs @ weights[width:].view(2, width))
        return (hidden * (1 + eta)) @ weights[:width]

    labels = outputs(start, 0) + pick(random, 0, 0.3) * torch.tensor(random.normal(size=2))
    on_labels = random.random() < 0.3

    def loss(weights, eta):
        errors = outputs(weights, 0) - eta[:2] if on_labels else outputs(weights, eta)
        return (errors - labels).square().mean()

    jacobian = torch.func.jacrev(outputs)(start, 0)
    model = {"kind": "custom", "width": width, "init": start.tolist(), "loss": loss}
    return model, float(torch.linalg.matrix_norm(jacobian, 2)) ** 2


def crossover(random: Random) -> dict:
    """Draw a model of any family, with a sweep of gamma around its curvature."""
    family = pick(random, "factorization", "student", "linear", "mlp", "mlp", "mlp")
    noise = noise_of(pick(random, *["ou"] * 5, "telegraph"), log_uniform(random, 0.005, 0.5), 1)
    if family == "factorization":
        model, curvature = factorization_model(random, largest_side=5)
    elif family == "student":
        model, curvature = student_model(random) | {"width": pick(random, 8, 16, 32)}, 1.0
    else:
        teacher = {"dim": int(random.integers(3, 9)), "outputs": pick(random, 1, 1, 3)}
        model = {"kind": family, "teacher": teacher, "test_samples": 2}
        model["samples"] = pick(random, 16, 32, 64)
        if family == "mlp":
            model["width"] = pick(random, 8, 16, 32, 64)
            model["activation"] = pick(random, "relu", "relu", "tanh")
            model["depth"] = pick(random, 1, 1, 2) if model["width"] < 32 else 1
            noise["at"] = pick(random, "units", "units", "units", "hidden", "inputs")
        curvature = _initial_curvature(model)
    step = log_uniform(random, 0.05, 0.4)
    steps = round(min(log_uniform(random, 150, 1500) / step, _MOST_STEPS / 2))
    dynamics = {"kind": "descent", "lr": step / curvature, "steps": steps}
    if random.random() < 0.25:
        dynamics |= {"momentum": 0.5, "lr": dynamics["lr"] / 2}
    if family == "mlp" and random.random() < 0.25:
        dynamics["batch_size"] = model["samples"] // 2
    gammas = (step * np.geomspace(0.008, 2, 7)).tolist()
    return {"model": model, "noise": noise, "dynamics": dynamics, "sweep": {"noise.gamma": gammas}}


def _initial_curvature(model: dict) -> float:
    dynamics = {"kind": "descent", "lr": 1, "steps": 1}
    plan = Plan(dropsde.Scenario(model=model, dynamics=dynamics, baselines=[]))
    ((job, footprint),) = plan.footprints.items()
    return 2 / stable_step(job, footprint)
