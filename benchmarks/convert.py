"""Short for `python -m benchmarks --only convert`."""

from benchmarks.harness.command import main

main("convert")
