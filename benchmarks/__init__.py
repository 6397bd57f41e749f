"""Speed and memory, measured beside the fastest peers. Run `python -m benchmarks.NAME`.

With AVX2_ONLY=1 in the environment, the kernels and the peers do without AVX-512.
"""

import os

# Each library reads its switch once, so they are set before any is imported.
if os.environ.get("AVX2_ONLY") == "1":
    os.environ.update(
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES="+avx2,+fma",
        ATEN_CPU_CAPABILITY="avx2",
        ONEDNN_MAX_CPU_ISA="AVX2",
        MKL_ENABLE_INSTRUCTIONS="AVX2",
        XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
    )
