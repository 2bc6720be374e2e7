"""The benchmark of conversion. Run it with `python -m benchmarks.convert`."""
