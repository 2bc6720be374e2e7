"""Writing to the terminal. Names and values come from users' data, so they are kept as text."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from shardfmt.wording import counted as counted
from shardfmt.wording import harmless as harmless
from shardfmt.wording import size as size


def say(text: str = "", *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(harmless(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def say_table(rows: Sequence[tuple[str, str]], indent: str = "") -> None:
    cells = [[harmless(cell).replace("\n", "\\n") for cell in row] for row in rows]
    width = min(40, max((len(name) for name, _ in cells), default=0))
    for name, value in cells:
        say(f"{indent}{name:<{width}}  {value}")


@contextmanager
def progress_bar(action: str, in_bytes: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of the bytes done and the bytes in all. Shows nothing when piped."""
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich import console, progress

    counts = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    with progress.Progress(
        action,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        *(counts if in_bytes else [progress.MofNCompleteColumn()]),
        progress.TimeRemainingColumn(),
        "left",
        console=console.Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(action, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
