"""The GPU's kernels, run on the CPU by Triton's interpreter."""

import os
import subprocess
import sys


def test_the_kernels_follow_the_torch_engine_in_the_interpreter():
    # Triton chooses the interpreter as it is imported, so this takes a process of its own.
    code = "from tests.engines.test_triton import in_the_interpreter; in_the_interpreter()"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )
