"""A table with a constant column and a target far from zero, as earlier releases stored its run.

This file, run as a script with the code of a release, wrote `table_COMMIT/`.
"""

import contextlib
import shutil
import sys
from pathlib import Path

import numpy as np

import dropsde

HERE = Path(__file__).parent
# Where the table lay then. The stored scenario names it.
FOLDER = "/tmp/table"
SETTINGS = {
    "model": {"kind": "linear"},
    "data": {"kind": "table", "path": "table.csv", "test_fraction": 0},
    "noise": "none",
    "dynamics": {"kind": "descent", "lr": 0.1, "steps": 5},
    "record": {"points": 2, "weights": True},
    "replicas": 1,
    "device": "cpu",
    "baselines": [],
    "analyses": [],
}


def write_table():
    rows = np.array([[k, k * k % 7, 0.998, 20 + k] for k in range(30)])
    np.savetxt("table.csv", rows, "%g", ",")
    return rows


if __name__ == "__main__":
    Path(FOLDER).mkdir()
    with contextlib.chdir(FOLDER):
        write_table()
        dropsde.run(SETTINGS, "out", figures=False, quiet=True)
    (stored := HERE / f"table_{sys.argv[1]}").mkdir()
    shutil.copy(Path(FOLDER, "out", "results.nc"), stored)
    shutil.rmtree(FOLDER)
