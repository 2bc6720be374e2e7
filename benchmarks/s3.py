"""Short for `python -m benchmarks --only s3`."""

from benchmarks.harness.command import main

main("s3")
