"""The benchmark suite: shardfmt beside MDS, LitData, WebDataset and Hugging Face datasets.

Pass a file of short samples and one of long samples. The datasets are made once and kept in the
work folder, in about 30 GB; after a change to shardfmt's writer, delete the folders named "ours".
Each section's results are kept there too, and the report has the newest of each. So --only reruns
some sections, and --only with no name just rebuilds the report. It needs Linux, and "access" needs
`minio` and `openssl` on the PATH. `benchmarks/contenders` explains how each library is set up.
"""

import argparse
import importlib
import os
import time
from pathlib import Path

import msgspec

from benchmarks import arguments, harness, report, sections
from benchmarks.corpus import name_for
from benchmarks.suite import chart, race
from benchmarks.suite.bench import Bench
from benchmarks.suite.results import Result, markdown
from benchmarks.suite.sessions import Sessions

_SECTIONS = {
    name: importlib.import_module(f"benchmarks.sections.{name}") for name in sections.NAMES
}


def main() -> None:
    options = _options()
    inputs = [*options.files, Path(__file__).with_name("peers.txt")]
    home = options.work / f"suite-{name_for(inputs, options.tokenizer, options.scale)}"
    files = dict(zip(["short", "long"], options.files, strict=True))
    with Sessions(options.peers_python) as sessions:
        bench = Bench(files, options.tokenizer, home, options.scale, options.repeats, sessions)
        for name in options.only:
            _SECTIONS[name].prepare(bench)
        if options.prepare:
            harness.note(f"The datasets are ready in {home}")
            return
        os.sync()  # Or the disk would be busy during the first timings.
        for name in options.only:
            _measure(name, bench)
    _report(home / "results", options)


def _measure(name: str, bench: Bench) -> None:
    began = time.perf_counter()
    result = _SECTIONS[name].measure(bench)
    settings = f"Tokeniser {bench.tokenizer}, scale {bench.scale:g}, up to {bench.repeats} repeats"
    result.setup = [report.machine(), settings, *bench.sessions.versions()]
    result.seconds = time.perf_counter() - began
    (bench.home / "results").mkdir(exist_ok=True)
    (bench.home / "results" / f"{name}.json").write_bytes(msgspec.json.encode(result))
    for each in result.targets:
        harness.note(
            f"  {each.work}: {each.result}; {each.target} is {report.verdict(each.is_met)}"
        )


def _report(folder: Path, options: argparse.Namespace) -> None:
    results = {
        name: msgspec.json.decode(path.read_bytes(), type=Result)
        for name in _SECTIONS
        if (path := folder / f"{name}.json").exists()
    }
    if not results:
        raise harness.BenchmarkError(f"{folder} has no results yet. Run some sections first.")
    print(markdown(results))
    if options.json:
        options.json.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    if options.chart:
        if not (bars := [bar for result in results.values() for bar in result.bars]):
            raise harness.BenchmarkError("No chart: none of these sections compares with a peer.")
        options.chart.write_text(chart.svg(bars, options.scale))


def _options() -> argparse.Namespace:
    methods = [f"{name}: {section.__doc__}" for name, section in _SECTIONS.items()]
    parser = arguments.parser("benchmarks", "\n".join([__doc__, race.__doc__, *methods]), repeats=5)
    add, names = parser.add_argument, list(_SECTIONS)
    add("--only", nargs="*", choices=names, default=names, metavar="SECTION", help="run only these")
    add("--scale", type=float, default=1.0, metavar="X", help="use this share of the data")
    add("--prepare", action="store_true", help="make and verify the datasets, and time nothing")
    add(
        "--chart",
        type=arguments.output,
        metavar="OUT.svg",
        help="also draw the ratios to the peers",
    )
    given = parser.parse_args()  # Before the peers are installed, which takes minutes.
    if len(given.files) != 2:
        parser.error("pass two files: one of short samples, and one of long samples")
    if not 0 < given.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    return arguments.parse(parser)


if __name__ == "__main__":
    arguments.run(main)
