"""A builder that tests can watch, stop and break through files, and a process that converts it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import shardfmt


class Watched(shardfmt.Builder):
    def __init__(self, folder, count=6):
        self._folder, self.count = os.fsencode(folder), count  # As a path, it would be input.

    @property
    def folder(self):
        return Path(os.fsdecode(self._folder))

    def units(self, split):
        return range(self.count)

    def generate(self, unit):
        with (self.folder / "log").open("a") as log:
            log.write(f"{unit} {os.getpid()}\n")
        yield from ({"n": unit * 10 + n} for n in range(5))
        wait_until(lambda: not (self.folder / f"hold-{unit}").exists())
        if (self.folder / f"fail-{unit}").exists():
            raise ValueError("bad data")

    def runs(self):
        """Each unit that was started, with its process."""
        lines = log.read_text().splitlines() if (log := self.folder / "log").exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def started(self):
        return sorted(unit for unit, _ in self.runs())

    def mark(self, what, *units):
        for unit in units:
            (self.folder / f"{what}-{unit}").touch()

    def unmark(self, what):
        for path in self.folder.glob(f"{what}-*"):
            path.unlink()

    def rank(self, out, **options):
        code = f"import sys, {__name__} as m; m.main(*sys.argv[1:])"
        command = [
            sys.executable,
            "-c",
            code,
            self.folder,
            str(self.count),
            out,
            json.dumps(options),
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, text=True, cwd=Path(__file__).parents[2], **pipes)


def main(folder, count, out, options):
    print(len(shardfmt.convert(Watched(folder, int(count)), out, **json.loads(options))))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
