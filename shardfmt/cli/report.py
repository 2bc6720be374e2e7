from pathlib import Path
from typing import Annotated

from typer import Option

from shardfmt.cli.display import say, size
from shardfmt.cli.plan import summary_lines
from shardfmt.cli.stream_options import StreamOptions, with_stream_options
from shardfmt.errors import UsageError


@with_stream_options
def report(
    stream: StreamOptions,
    out: Annotated[str, Option("--out", "-o", metavar="FILE.html", help="The page to write.")],
    samples: Annotated[
        int, Option(min=0, max=200, metavar="N", help="Show N samples, which --seed draws.")
    ] = 12,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="Decode with this tokeniser.  [default: the dataset's]"),
    ] = None,
) -> None:
    """Write a web page with a dataset's columns, histograms and samples.

    With the options of `plan`, such as --batch-size and --seq-len, it also draws the batches.
    """
    from shardfmt.read.opening import open_reader
    from shardfmt.report.page import DatasetPart, RunPart, render, warnings_of

    if "://" in out or not out.lower().endswith((".html", ".htm")):
        raise UsageError(f"--out takes a local file whose name ends in .html, not {out!r}.")
    run = None
    if _describes_a_run(stream):
        pipeline, share = stream.open()
        facts = summary_lines(pipeline.summary(share), stream)
        run, readers = RunPart.of(pipeline, share, facts, stream.by), pipeline.readers
    else:
        readers = [open_reader(each, stream.split, None, stream.version) for each in stream.folders]
    datasets = [DatasetPart.of(each, samples, stream.seed, tokenizer) for each in readers]

    path, page = Path(out).expanduser(), render(datasets, run).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(page)
    for message in warnings_of(datasets, run):
        say(f"Warning: {message}", error=True)
    say(f"Wrote {out} ({size(len(page))}). Open it in a browser.")


def _describes_a_run(stream: StreamOptions) -> bool:
    """Whether any option was given but those that choose the data and the draw."""
    plain = StreamOptions(
        stream.folders, seed=stream.seed, split=stream.split, version=stream.version
    )
    return stream != plain
