"""The manual's Slurm recipe on a real Slurm. It takes about three minutes, mostly asleep."""

import gc
import os
from collections import Counter
from datetime import datetime

import pytest

import dropsde
from tests.helpers import DESCENT, assert_close, scenario
from tests.slow.slurm import jobs, one_node_slurm, output_of
from tests.test_docs import blocks, text_of

pytestmark = [
    # Only on request, because it starts daemons as root.
    pytest.mark.skipif(not os.environ.get("DROPSDE_TEST_SLURM"), reason="set DROPSDE_TEST_SLURM=1"),
    pytest.mark.filterwarnings("default"),
]
STEPS, LATE_SECONDS = 1000, 25
SMALLER = {
    '"job_cpu": 8': '"job_cpu": 1',
    '"~"': '"."',
    "32GB": "4GB",
    "4:00:00": "1:00",
    '"--gpus=1"': "",
    "minimum_jobs=16, maximum_jobs=16": "minimum_jobs=2, maximum_jobs=2",
}
# Sleeping makes the run outlast a walltime on any machine.
LOSS = """
import os, time

def loss(w, eta):
    if job := os.environ.get("SLURM_JOB_ID"):
        time.sleep(0.1)
        with open("calls.txt", "a") as calls:
            print(job, file=calls)
    return ((w * (1 + eta)).sum() - 1) ** 2
"""


def small_recipe():
    (recipe,) = (code for _, code in blocks(text_of("gpu-and-clusters")) if "SLURMCluster" in code)
    for large, small in SMALLER.items():
        assert large in recipe
        recipe = recipe.replace(large, small)
    return recipe


def test_the_recipe_uses_a_late_job_and_outlasts_a_walltime(here):
    (here / "slow.py").write_text(LOSS)
    given = scenario(
        model={"kind": "custom", "width": 2, "loss": "slow.py:loss", "init": [1, 2]},
        dynamics=DESCENT | {"steps": STEPS},
    )
    (here / "fashion_mnist.yaml").write_text(given.to_yaml())
    recipe = small_recipe().replace("scheduler=client", "scheduler=client, allow_code=True")
    with one_node_slurm():
        output_of("sbatch", "--mem=1", f"--wrap=sleep {LATE_SECONDS}")
        exec(recipe, {})
        listed = jobs()
    gc.collect()  # dask-jobqueue leaves the certificate's files open, which gives a warning.

    print("Jobs:", *listed, sep="\n")
    _, first, late, *_ = listed
    assert first[1] == "TIMEOUT"
    delay = datetime.fromisoformat(late[2]) - datetime.fromisoformat(first[2])
    assert delay.total_seconds() > LATE_SECONDS / 2
    calls = Counter((here / "calls.txt").read_text().split())
    assert min(calls[job] for job in "234") > 20
    # Two halves, of which each lost at most one interval between checkpoints.
    assert calls.total() < 2 * STEPS + 200
    results = dropsde.open_results("runs/fashion_mnist")
    assert not results.attrs["problems"]
    assert_close(results["position"], dropsde.run(given, allow_code=True, quiet=True)["position"])
