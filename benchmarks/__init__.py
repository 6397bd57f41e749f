"""Speed and memory, measured beside the fastest peers. Run `python -m benchmarks.NAME`."""
