"""The time that the theory takes to predict every path of the main job."""

import time
from pathlib import Path

import numpy as np

import dropsde
from benchmarks.measure import best_seconds, is_quick
from dropsde.scenario import load
from dropsde.theory.student_closure import predict_student_flow

MAIN_JOB = Path(__file__).parents[1] / "scenarios" / "student_teacher.yaml"


def main() -> None:
    quick = is_quick(__doc__)
    changes = {"baselines": [], "analyses": []}
    if quick:
        changes |= {"replicas": 1, "dynamics.duration": 2}
    # The simulation supplies the starts and the times.
    results = dropsde.run(load(MAIN_JOB).override(changes), quiet=True)
    first_cell = results.to_dataset().isel(gamma=0, sigma=0)
    starts, times = first_cell["weights"].isel(snapshot=0).values, results["time"].values

    def predict():
        return predict_student_flow(
            starts,
            first_cell["teacher_weights"].isel(replica=0).values,
            beta=np.sqrt(results.sizes["unit"]),
            gamma=results["gamma"].values[:, None, None],
            variance=results["sigma"].values[:, None] ** 2,
            times=times,
        )

    wall = best_seconds({"": predict}, rounds=1 if quick else 3)[""]
    started = time.process_time()
    paths = predict().loss[..., 0].size
    cpu = time.process_time() - started
    print(f"{paths} paths, each observed at {times.size} times up to {times[-1]:g}")
    print(f"  {wall:.2f} s; {cpu:.2f} s of CPU, or {cpu / paths * 1e3:.1f} ms a path")


if __name__ == "__main__":
    main()
