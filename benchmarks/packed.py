"""Speed, fill and size of packed token batches from local disk, beside MDS, LitData and HF.

Each file is tokenised once, and every contender stores those very ids.

Speed is real tokens per CPU second, of all threads, without loader workers. It covers building the
dataset object and one whole shuffled epoch of three int64 tensors a batch, but not imports. A fast
epoch is repeated until a CPU second has passed. Files are in the page cache. The peers read the
tokens alone, uncompressed, as they would from a warm cache of their own; they share one packer,
and need no DataLoader. The modules in `benchmarks/contenders` explain each configuration.

Fill is real tokens over all places in the rows. It is counted in an untimed first epoch, which
also proves that the contender delivers the whole corpus.

Size is that of all files, against MDS with zstd and the same columns.
"""

import argparse
import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import harness, peers_venv, report
from benchmarks.columns import TOKENS
from benchmarks.contenders import CONTENDERS, MDS
from benchmarks.corpus import Corpus, prepare
from benchmarks.task import Task
from shardfmt import ShardfmtError


def main() -> None:
    options = _options()
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    # Not resolved: a venv's Python is a link to one that lacks its packages.
    python = (options.peers_python or peers_venv.ensure(work / "peers")).absolute()
    results = []
    for source in options.files:
        with TemporaryDirectory(dir=work) as scratch:
            harness.note(f"Tokenising {source}")
            corpus = prepare(source, Path(scratch), options.tokenizer)
            results.append(_measure(corpus, python, Path(scratch), options.repeats))
    print(report.markdown(results, options.tokenizer))
    if options.json:
        setup = {"machine": report.machine(), "tokenizer": options.tokenizer}
        record = setup | {"results": [asdict(result) for result in results]}
        options.json.write_text(json.dumps(record, indent=2) + "\n")


def _measure(corpus: Corpus, python: Path, scratch: Path, repeats: int) -> report.Result:
    with ExitStack() as stack:
        workers = {
            each: stack.enter_context(harness.start(each, python, scratch)) for each in CONTENDERS
        }
        harness.note("Writing the peers' datasets")
        zipped = scratch / "mds-zstd"
        workers[MDS].ask("write", parquet=corpus.parquet, out=zipped, columns=None, compress=True)
        tasks = {}
        for contender, worker in workers.items():
            out = corpus.dataset if contender.is_ours else scratch / contender.module
            if not contender.is_ours:
                worker.ask(
                    "write", parquet=corpus.parquet, out=out, columns=[TOKENS], compress=False
                )
            tasks[worker] = Task(str(out), corpus.dtype, corpus.pad_id)
        measured = harness.race(tasks, corpus.tally, repeats)
    sizes = _size(corpus.dataset), _size(zipped)
    return report.Result(corpus.name, corpus.samples, corpus.tally.tokens, *sizes, measured)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.packed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE.jsonl", help='lines with a "text" field')
    add("--work", type=Path, required=True, metavar="DIR", help="for scratch data and the venv")
    add("--peers-python", type=Path, metavar="PATH", help="a Python with peers.txt installed")
    add("--tokenizer", default="openai-community/gpt2", metavar="NAME", help="default: %(default)s")
    add("--repeats", type=int, default=5, metavar="N", help="default: %(default)s")
    add("--json", type=Path, metavar="OUT", help="also write every timing to this file")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    for path in [*options.files, options.peers_python]:
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    return options


if __name__ == "__main__":
    try:
        main()
    except (harness.BenchmarkError, ShardfmtError) as error:
        sys.exit(str(error))
