"""Reading a large table beside pandas, each in a process of its own."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import fresh_process, is_quick

READERS = {
    "dropsde": (
        "import dropsde.catalog, dropsde.data.table; from dropsde.data.source import load_data; "
        "from dropsde.scenario.data import Table",
        "load_data(Table(kind='table', path=path))",
    ),
    "pandas": ("import pandas", "pandas.read_csv(path).to_numpy()"),
    # Given a path, pandas may read on all cores. It reads an open file on one.
    "pandas, one core": ("import pandas", "pandas.read_csv(open(path, 'rb')).to_numpy()"),
}
SHAPES = {"long": (320_000, 21), "wide": (3350, 2000)}


def cost(imports: str, read: str, path: Path) -> tuple[float, float]:
    """Return the seconds of the reading alone, and the peak megabytes of the whole process."""
    code = (
        f"import json, sys, time; {imports}; path = json.load(sys.stdin); "
        f"started = time.perf_counter(); {read}; print(time.perf_counter() - started)"
    )
    printed, peak = fresh_process(code, str(path))
    return float(printed), peak


def main() -> None:
    quick = is_quick(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        for name, (rows, columns) in SHAPES.items():
            values = np.random.default_rng(0).normal(size=(20 if quick else rows, columns))
            path = Path(folder, f"{name}.csv")
            pd.DataFrame(values).add_prefix("x").to_csv(path, index=False, float_format="%.6f")
            turns = [
                {who: cost(*reader, path) for who, reader in READERS.items()}
                for _ in range(1 if quick else 3)
            ]
            print(
                f"{len(values):,} rows of {columns:,} columns, {path.stat().st_size / 1e6:.0f} MB"
            )
            for who in READERS:
                seconds, peak = min(turn[who] for turn in turns)
                print(f"  {who:<18}{seconds:6.2f} s{peak:6.0f} MB")


if __name__ == "__main__":
    main()
