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

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import arguments, harness, report
from benchmarks.columns import TOKENS
from benchmarks.contenders import CONTENDERS, MDS
from benchmarks.corpus import Corpus, prepare, stored_bytes
from benchmarks.task import Task
from shardfmt import ShardfmtError


def main() -> None:
    options = arguments.parse(arguments.parser("benchmarks.packed", __doc__, repeats=5))
    work, python = options.work, options.peers_python
    results = []
    for source in options.files:
        with TemporaryDirectory(dir=work) as scratch:
            harness.note(f"Tokenising {source}")
            corpus = prepare([source], Path(scratch), options.tokenizer)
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
    sizes = stored_bytes(corpus.dataset), stored_bytes(zipped)
    return report.Result(corpus.name, corpus.samples, corpus.tally.tokens, *sizes, measured)


if __name__ == "__main__":
    try:
        main()
    except (harness.BenchmarkError, ShardfmtError) as error:
        sys.exit(str(error))
