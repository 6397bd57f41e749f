"""Results folders of 44a2393 that have a history, or whose jobs have changed since.

Run as a script with the code of that release, this file wrote them into `44a2393/`. Do not run it
with later code: the point is that these files never change.
"""

import contextlib
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import dropsde

HERE = Path(__file__).absolute().parent / "44a2393"
STUDENT = {
    "model": {"kind": "student_teacher", "width": 4},
    "noise": {"kind": "ou", "gamma": 1, "sigma": 0.5},
    "dynamics": {"kind": "flow", "dt": 0.05, "duration": 1},
    "record": {"points": 3, "spacing": "linear"},
    "precision": "float64",
    "replicas": 2,
    "device": "cpu",
    "baselines": [],
    "analyses": [],
}
CONTINUED = STUDENT | {"start": "stand_ins", "engine": "torch"}
THEORIES = STUDENT | {
    "model": {"kind": "matrix_sensing", "width": 2, "target": {"matrix": [[1.0]]}},
    "sweep": {"noise.sigma": [0, 0.1]},
    "baselines": ["limit", "katzenberger", "predicted"],
    "replicas": 1,
    "engine": "torch",
}
NUMBERED = STUDENT | {
    "model": {"kind": "linear"},
    "data": {"kind": "table", "path": "numbered.csv"},
    "engine": "torch",
}


def write_numbered_table(factor=1):
    rows = (f"{k},{k * k % 7},{factor * (k % 3)}\n" for k in range(20))
    Path("numbered.csv").write_text("id,a,y\n" + "".join(rows))


def run(settings, out):
    return dropsde.run(settings, out, figures=False, quiet=True)


def write_unfinished():
    """Leave a checkpoint at half-time, as Ctrl-C would."""
    from dropsde.runner.checkpoint import Checkpoint

    def save_and_stop(self, state, recording):
        if state.step >= 10:
            self.save(state, recording)
            raise KeyboardInterrupt

    with (
        mock.patch.object(Checkpoint, "save_if_due", save_and_stop),
        contextlib.suppress(KeyboardInterrupt),
    ):
        run(STUDENT | {"engine": "torch"}, "unfinished")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        # The second run lists the keys of the fused kernel, and the first one's cells stand in.
        run(STUDENT | {"engine": "torch"}, "stand_ins")
        run(STUDENT, "stand_ins")
        run(CONTINUED, "continued")
        run(THEORIES, "theories")
        write_numbered_table()
        run(NUMBERED, "numbered")
        write_unfinished()
        unneeded = shutil.ignore_patterns("report.html", "summary.csv", "scenario.yaml", "lock")
        for name in ("stand_ins", "continued", "theories", "numbered", "unfinished"):
            shutil.copytree(name, HERE / name, ignore=unneeded)
