"""What schedules cost: a sweep of the student with a schedule in every cell, beside a constant one.

Both sweeps have the main job's size and take the same steps. The times are those of the processor
on one thread, taken in turns, so that other load on the machine hits both alike.
"""

import time
from collections.abc import Callable

import torch

from benchmarks.measure import is_quick, run_loop

LIMIT = 1.15
GAMMAS, STRENGTHS = [1e-3, 1e-2, 0.1, 1, 10], [0.1, 0.25, 0.5]


def falling(peaks: list[float], shape: str = "linear") -> list[dict]:
    return [{"schedule": [peak, peak / 100], "shape": shape} for peak in peaks]


def sweeps(steps: int) -> dict[str, tuple[dict, dict]]:
    """Return each comparison's constant scenario, and its scheduled one."""

    def scenario(noise: str, dynamics: dict, **sweep: list) -> dict:
        return {
            "model": {"kind": "student_teacher", "width": 50},
            "noise": {"kind": noise},
            "dynamics": dynamics,
            "sweep": {key.replace("_", "."): values for key, values in sweep.items()},
            "baselines": [],
            "device": "cpu",
            # With auto, the weakest falling noise would take float64.
            "precision": "float32",
        }

    flow = {"kind": "flow", "dt": 0.05, "duration": 0.05 * steps}
    descent, lrs = {"kind": "descent", "steps": steps}, [0.01, 0.02, 0.05, 0.1, 0.2]
    strengths, gammas = falling(STRENGTHS), falling(GAMMAS, "log")
    return {
        "ou: sigma": (
            scenario("ou", flow, noise_gamma=GAMMAS, noise_sigma=STRENGTHS),
            scenario("ou", flow, noise_gamma=GAMMAS, noise_sigma=strengths),
        ),
        "ou: sigma and gamma": (
            scenario("ou", flow, noise_gamma=GAMMAS, noise_sigma=STRENGTHS),
            scenario("ou", flow, noise_gamma=gammas, noise_sigma=strengths),
        ),
        "telegraph: p and gamma": (
            scenario("telegraph", flow, noise_gamma=GAMMAS, noise_p=STRENGTHS),
            scenario("telegraph", flow, noise_gamma=gammas, noise_p=strengths),
        ),
        "bernoulli: p and lr": (
            scenario("bernoulli", descent, dynamics_lr=lrs, noise_p=STRENGTHS),
            scenario("bernoulli", descent, dynamics_lr=falling(lrs, "cosine"), noise_p=strengths),
        ),
    }


def processor_seconds(action: Callable[[], object]) -> float:
    started = time.process_time()
    action()
    return time.process_time() - started


def main() -> None:
    torch.set_num_threads(1)
    quick = is_quick(__doc__)
    steps, rounds = (100, 1) if quick else (20_000, 3)
    print(f"15 cells x 8 replicas, width 50, {steps:,} steps. Best of {rounds}, in seconds:")
    print(f"  {'schedules of':<26}{'constant':>10}{'scheduled':>11}{'ratio':>8}")
    ratios = []
    for name, scenarios in sweeps(steps).items():
        loops = [run_loop(scenario) for scenario in scenarios]
        # The first round loads the kernels, and does not count.
        turns = [[processor_seconds(loop) for loop in loops] for _ in range(rounds + 1)][1:]
        constant, scheduled = map(min, zip(*turns, strict=True))
        ratios.append(scheduled / constant)
        print(f"  {name:<26}{constant:10.3f}{scheduled:11.3f}{ratios[-1]:8.2f}")
    assert quick or max(ratios) <= LIMIT, f"a scheduled sweep takes over {LIMIT} times as long"


if __name__ == "__main__":
    main()
