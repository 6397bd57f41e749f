"""How often each verdict raises an alarm on a sound run, over many seeds.

Each run lies within the range of the theories that judge it, so every alarm is false. The share of
"ok" is shown too, since a verdict that could never tell would raise no alarm either.
"""

import sys
from collections import Counter, defaultdict

import dropsde
from benchmarks.measure import is_quick

SEEDS, REPLICAS, LIMIT = 100, (1, 8), 0.05
_SENSING = {"kind": "matrix_sensing", "width": 4, "target": {"shape": [4, 3], "rank": 2}}
_STUDENT = {"kind": "student_teacher", "width": 50, "teacher": {"angles": [20, 80, 150]}}
_TEACHER = {"dim": 8, "units": 4, "scale": 0.5, "inputs": "sphere"}
_EVEN = {"points": 41, "spacing": "linear"}
SOUND_RUNS = {
    "student": {
        "model": _STUDENT,
        "noise": {"kind": "ou", "sigma": 0.25},
        "dynamics": {"kind": "flow", "dt": 0.05, "duration": 1000},
        "sweep": {"noise.gamma": [0.01, 0.1, 1, 10]},
        "analyses": ["regularizer", "rate", "step", "noise", "torchsde"],
    },
    "settled sensing": {
        "model": _SENSING,
        "noise": {"kind": "bernoulli"},
        "dynamics": {"kind": "descent", "lr": 0.01, "steps": 8000},
        "record": _EVEN,
        "sweep": {"noise.p": [0.2, 0.3, 0.4]},
        "analyses": ["regularizer", "long_run", "settled", "noise"],
    },
    "weak noise": {
        "model": _SENSING,
        "noise": {"kind": "ou", "gamma": 10},
        "dynamics": {"kind": "flow", "dt": 0.05, "slow_duration": 1},
        "record": _EVEN,
        "sweep": {"noise.sigma": [0.07, 0.1]},
        "baselines": ["limit"],
        "analyses": ["small_noise", "rate"],
    },
    "small network": {
        "model": {"kind": "mlp", "width": 8, "teacher": _TEACHER, "samples": 200},
        "noise": {"kind": "bernoulli", "p": 0.2},
        "dynamics": {"kind": "descent", "lr": 0.05, "steps": 200},
        "analyses": ["bounds"],
    },
}


def marks_of(settings: dict, seeds: int, replicas: int) -> dict[str, Counter]:
    """Count each verdict's marks over the seeds."""
    counts = defaultdict(Counter)
    for seed in range(seeds):
        scenario = {"baselines": [], "record": {"points": 100}} | settings
        results = dropsde.run(scenario | {"seed": seed, "replicas": replicas}, quiet=True)
        for name in settings["analyses"]:
            said = results[f"analysis/{name}"].attrs
            if said["status"] == "error":
                raise RuntimeError(said["verdict"])
            counts[name][said.get("mark", said["status"])] += 1
    return counts


def main() -> None:
    quick = is_quick(__doc__)
    seeds, worst = 1 if quick else SEEDS, 0
    print(f"Of {seeds} seeds\n{'run':<17}{'verdict':<13}replicas  alarms  ok  cannot tell  other")
    for run, settings in SOUND_RUNS.items():
        for replicas in REPLICAS:
            for name, marks in marks_of(settings, seeds, replicas).items():
                alarms = marks.pop("warn", 0) + marks.pop("differs", 0)
                sure, unsure = marks.pop("pass", 0), marks.pop("cannot tell", 0)
                counts = f"{replicas:8}{alarms:8}{sure:4}{unsure:13}{marks.total():7}"
                print(f"{run:<17}{name:<13}{counts}", flush=True)
                worst = max(worst, alarms / seeds)
    if worst > LIMIT and not quick:
        sys.exit(f"A verdict raises false alarms in {worst:.0%} of runs.")


if __name__ == "__main__":
    main()
