"""The machinery that all sections share.

1. `command` reads the options, and gives each section a `Bench`.
2. The `Bench` tokenises the user's files, and has each contender write its copy of a dataset.
3. A section opens a `Session`, which is a fresh process of one contender, and calls a function
   there. Such a call is a trial. A `Race` is a set of trials that time the same epoch.
4. The section returns a `Result`, and `report` turns the results into Markdown.

The peers' processes import this package too, from a venv that lacks shardfmt's dependencies.
"""

import sys


class BenchmarkError(Exception):
    """The input is wrong, or a contender failed or delivered the wrong data."""


def note(message: str) -> None:
    """Tell the user how far the run is."""
    print(f"{message}\n", end="", file=sys.stderr, flush=True)  # One write, as threads call it.
