"""The command line that all benchmarks share."""

import argparse
import compileall
import os
import sys
from collections.abc import Callable
from pathlib import Path

import shardfmt.converters
from benchmarks import peers_venv, texts
from benchmarks.harness import BenchmarkError
from shardfmt import ShardfmtError


def parser(module: str, description: str | None, repeats: int) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        f"python -m {module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = result.add_argument
    add("files", nargs="+", type=Path, metavar="FILE.jsonl", help='lines with a "text" field')
    add("--work", type=Path, required=True, metavar="DIR", help="for datasets and the venv")
    add("--peers-python", type=Path, metavar="PATH", help="a Python with peers.txt installed")
    add("--tokenizer", default="openai-community/gpt2", metavar="NAME", help="default: %(default)s")
    add("--repeats", type=count, default=repeats, metavar="N", help="default: %(default)s")
    add("--json", type=output, metavar="OUT", help="also write every timing to this file")
    return result


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The options, with the work folder made, and the peers installed unless they were given."""
    options = parser.parse_args()
    for path in [*options.files, options.peers_python]:
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    for path in options.files:
        texts.check(path)
    # As pip does for the peers. Python may be set not to, and each worker would then compile it.
    for package in (shardfmt, shardfmt.converters):
        compileall.compile_dir(package.__path__[0], quiet=2)
    options.work = options.work.resolve()
    options.work.mkdir(parents=True, exist_ok=True)
    # Not resolved: a venv's Python is a link to one that lacks its packages.
    python = options.peers_python or peers_venv.ensure(options.work / "peers")
    options.peers_python = python.absolute()
    peers_venv.check(options.peers_python)
    return options


def run(main: Callable[[], None]) -> None:
    """An expected failure ends in its message, not in a traceback."""
    try:
        main()
    except (BenchmarkError, ShardfmtError) as error:
        sys.exit(str(error))


def output(text: str) -> Path:
    """A file that is written at the end, which would be too late to fail."""
    path = Path(text)
    place = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {path}")
    return path


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
