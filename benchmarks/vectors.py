"""Short for `python -m benchmarks --only vectors`."""

from benchmarks.harness.command import main

main("vectors")
