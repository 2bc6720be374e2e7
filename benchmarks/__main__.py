"""The entry point: `python -m benchmarks --help`."""

from benchmarks.harness.command import main

main()
