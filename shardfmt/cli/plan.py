import json
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from shardfmt.cli.arguments import AsJson
from shardfmt.cli.display import counted, say, say_table, size
from shardfmt.cli.stream_options import StreamOptions, with_stream_options


@with_stream_options
def plan(
    stream: StreamOptions,
    store: Annotated[
        bool, Option("--store", help="Keep the count of rows beside the dataset, for all ranks.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the steps, fill and costs of an epoch or a run on a cluster, without launching it."""
    pipeline, share = stream.open()
    summary = pipeline.summary(share)
    stored = pipeline.store_plans() if store else []
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        say_table(summary_lines(summary, stream))
    if store:
        done = f"Stored {', '.join(stored)}" if stored else "Nothing to store: totals suffice here."
        say(done, error=as_json)
    for message in pipeline.warnings(share):
        say(f"Warning: {message}", error=True)


def summary_lines(summary: dict[str, Any], stream: StreamOptions) -> list[tuple[str, str]]:
    def count(key: str, noun: str) -> str:
        return counted(summary[key], noun)

    def example(key: str) -> str:
        if not (found := summary["examples"].get(key)):
            return ""
        source = f" of {found['source']}" if "sources" in summary else ""
        return f", such as sample {found['sample']}{source}"

    tokens = "" if summary["tokens"] is None else f", {count('tokens', 'token')}"
    dropped = []
    if tail := summary["dropped_rows"]:  # Under a budget, the summary's rows are whole batches.
        batches = f"{tail:,} of the batches"
        dropped.append(f"{counted(tail, 'row') if stream.budget is None else batches} at the tail")
    lost, overlong = count("dropped_tokens", "token"), example("overlong_samples")
    if summary["dropped_samples"]:
        dropped.append(f"{count('dropped_samples', 'sample')} ({lost}){overlong}")
    if summary["truncated_samples"]:
        dropped.append(f"{lost} from {count('truncated_samples', 'sample')}{overlong}")
    if summary["empty_samples"]:
        dropped.append(f"{count('empty_samples', 'sample')} without tokens")
    training, about = [], "about " if summary["labels_are_estimated"] else ""
    if summary["split_samples"]:
        training.append(("Split", count("split_samples", "sample") + overlong))
    if summary["trained_share"] is not None:
        training.append(("Trained on", f"{about}{summary['trained_share']:.1%} of the tokens"))
    for heading, key in ("No label", "unlabelled_samples"), ("Prompt cut", "parted_samples"):
        if summary[key]:
            training.append((heading, about + count(key, "sample") + example(key)))
    order = "shuffled" if stream.shuffle else "in order"
    steps = f"{summary['steps_per_rank']:,}"
    if stream.budget is None:
        steps += f" ({count('rows_per_rank', 'row')})"
    read = f"{size(summary['bytes_read_per_rank'])} of {size(summary['dataset_bytes'])}"
    return [
        ("Data", count("samples", "sample") + tokens),
        (
            "Rows" if stream.budget is None else "Batches",
            f"{summary['rows']:,}, {order}, in {count('lanes', 'lane')}",
        ),
        ("Steps a rank", steps),
        *_waste(summary, stream.balance),
        ("Filler", f"{count('filler_rows', 'row')} in all"),
        ("Read a rank", read),
        ("Memory a rank", f"about {size(summary['memory_per_rank'])}"),
        *((source["source"], _share(source)) for source in summary.get("sources", ())),
        *_stages(summary, stream.by),
        ("Dropped", "; ".join(dropped) or "nothing"),
        *training,
    ]


def _waste(summary: dict[str, Any], is_balanced: bool) -> Iterator[tuple[str, str]]:
    if summary["padding"] is not None:
        yield "Padding", f"about {summary['padding']:.1%}"
    elif summary["fill"] is not None:
        yield "Fill", f"{summary['fill']:.2%}"
    if summary["waiting"] is not None and summary["ranks"] > 1:
        without, balanced = (f"{summary[key]:.1%}" for key in ("waiting", "waiting_balanced"))
        both = (
            f"{balanced}, or {without} without" if is_balanced else f"{without}, or {balanced} with"
        )
        yield "Waiting", f"{both} --balance (a model of FLOPs)"


def _stages(summary: dict[str, Any], unit: str) -> Iterator[tuple[str, str]]:
    for number, stage in enumerate(summary.get("stages", ()), 1):
        steps = f"{counted(stage['steps'], 'step')} from step {stage['first_step']:,}"
        when = steps if stage["steps"] else "has no step"
        yield f"Stage {number}", f"from {stage['start']:,} {unit}: {when}"
        for source in stage["sources"] if stage["steps"] else ():
            yield f"  {source['source']}", _share(source)


def _share(source: dict[str, Any]) -> str:
    tokens = "" if source["token_share"] is None else f", {source['token_share']:.1%} of tokens"
    return f"{source['sample_share']:.1%} of samples{tokens}, {source['repeats']:.3g} repeats"
