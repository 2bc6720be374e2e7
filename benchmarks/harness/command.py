"""shardfmt beside MDS, LitData, WebDataset and Hugging Face datasets. It needs Linux.

Pass a file of short samples and one of long samples. "s3", "convert" and "token_files" take any
number of files, and "vectors" needs none. Those four sections run only if they are named.

The datasets are made once and kept in the work folder, in about 30 GB; after a change to shardfmt's
writer, delete the folders named "ours". Each section's results are kept there too, and the report
has the newest of each. So --only reruns some sections, and --only with no name just rebuilds the
report. `benchmarks/contenders` explains how each library is set up.
"""

import argparse
import importlib
import json
import os
import platform
import sys
import time
from dataclasses import replace
from pathlib import Path

import msgspec

from benchmarks import sections
from benchmarks.harness import BenchmarkError, chart, corpus, note, peers, race, report
from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Result
from benchmarks.harness.sessions import Sessions
from shardfmt import ShardfmtError

_SECTIONS = {name: importlib.import_module(f"benchmarks.sections.{name}") for name in sections.ALL}


def main(section: str | None = None) -> None:
    """Run the command. Given a `section`, run and report that one alone."""
    try:
        options = parse(sys.argv[1:], section)
        results = _run(options)
        if not options.prepare:
            _report(results, [section] if section else sections.ALL, options)
    except (BenchmarkError, ShardfmtError) as error:
        sys.exit(str(error))


def parse(arguments: list[str], section: str | None = None) -> argparse.Namespace:
    """The options, checked now because the work takes minutes."""
    parser = _parser(section)
    options = parser.parse_args(arguments)
    for path in [*options.files, options.peers_python]:
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    if options.baseline and not (options.baseline / "shardfmt" / "__init__.py").is_file():
        parser.error(f"{options.baseline} is not a checkout of shardfmt")
    if set(options.only) & set(sections.USUAL):
        if len(options.files) != 2:
            parser.error("pass two files: one of short samples, and one of long samples")
        if options.scale > 1:
            parser.error("--scale must be at most 1")
    elif not options.files and set(options.only) - {"vectors"}:
        parser.error("pass at least one FILE.jsonl")
    for path in options.files:
        corpus.check(path)
    return options


def _run(options: argparse.Namespace) -> Path:
    """Prepare and measure the chosen sections, and return the folder of results."""
    chosen, work = {name: _SECTIONS[name] for name in options.only}, options.work.resolve()
    name = corpus.name_for([*options.files, peers.REQUIREMENTS], options.tokenizer, options.scale)
    home = work / f"run-{name}"
    (results := home / "results").mkdir(parents=True, exist_ok=True)
    needed = {each.package for section in chosen.values() for each in section.CONTENDERS}
    python = peers.python_with(needed - {"shardfmt"}, options.peers_python, work / "peers")
    with Sessions(python, options.baseline) as sessions:
        bench = Bench(options, home, sessions)
        for section in chosen.values():
            section.prepare(bench)
        if options.prepare:
            note(f"The datasets are ready in {home}")
            return results
        os.sync()  # Or the disk would be busy during the first timings.
        for name, section in chosen.items():
            repeats = options.repeats or getattr(section, "REPEATS", bench.repeats)
            began = time.perf_counter()
            result = section.measure(replace(bench, repeats=repeats))
            settings = f"Tokeniser {options.tokenizer}, scale {options.scale:g}"
            result.setup = [_machine(), settings, *sessions.versions()]
            result.repeats, result.seconds = repeats, time.perf_counter() - began
            (results / f"{name}.json").write_bytes(msgspec.json.encode(result))
            for each in result.targets:
                note(f"  {each.work}: {each.result}; {each.target} is {each.verdict}")
    return results


def _report(folder: Path, names: list[str], options: argparse.Namespace) -> None:
    results = {
        name: msgspec.json.decode(path.read_bytes(), type=Result)
        for name in names
        if (path := folder / f"{name}.json").exists()
    }
    if not results:
        raise BenchmarkError(f"{folder} has no results yet. Run some sections first.")
    print(report.markdown(results))
    if options.json:
        options.json.write_text(json.dumps(msgspec.to_builtins(results), indent=2) + "\n")
    if options.chart:
        if not (bars := [bar for result in results.values() for bar in result.bars]):
            raise BenchmarkError("No chart: none of these sections compares with a peer.")
        options.chart.write_text(chart.svg(bars, options.scale))


def _parser(section: str | None) -> argparse.ArgumentParser:
    methods = [f"{name}: {each.__doc__}" for name, each in _SECTIONS.items()]
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{section}" if section else "python -m benchmarks",
        description="\n".join([__doc__, race.__doc__, *methods]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    if section:
        parser.description = _SECTIONS[section].__doc__
        parser.set_defaults(only=[section])
    else:
        names = {"choices": sections.ALL, "default": sections.USUAL, "metavar": "SECTION"}
        add("--only", nargs="*", help="run only these", **names)
    add("files", nargs="*", type=Path, metavar="FILE.jsonl", help='lines with a "text" field')
    add("--work", type=Path, required=True, metavar="DIR", help="for datasets and the peers' venv")
    add("--peers-python", type=Path, metavar="PATH", help="a Python that has the peers already")
    add("--baseline", type=Path, metavar="PATH", help="another checkout of shardfmt to compare")
    add("--tokenizer", default="openai-community/gpt2", metavar="NAME", help="default: %(default)s")
    add("--repeats", type=_count, metavar="N", help="default: 5, and fewer in slow sections")
    add("--scale", type=_positive, default=1.0, metavar="X", help="use this share of the data")
    add("--prepare", action="store_true", help="make and verify the datasets, and time nothing")
    add("--json", type=_output, metavar="OUT", help="also write every figure to this file")
    add("--chart", type=_output, metavar="OUT.svg", help="also draw the ratios to the peers")
    add("--size", default="1GB", help="s3: the least size of shardfmt's dataset; default: 1GB")
    add("--trials", type=_count, default=5, metavar="N", help="s3: first batches; default: 5")
    add("--gigabytes", type=_positive, default=4, metavar="X", help="vectors: default: 4")
    return parser


def _output(text: str) -> Path:
    """A file that is written at the end, which would be too late to fail."""
    path = Path(text)
    place = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {path}")
    return path


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number of at least 1")
    return int(text)


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be a number above 0")
    return float(text)


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    model = next(models, platform.machine())
    return f"{model}, {os.cpu_count()} cores, Python {platform.python_version()}"
