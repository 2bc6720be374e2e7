"""The machinery of `python -m benchmarks`. What it measures is in `benchmarks.sections`."""
