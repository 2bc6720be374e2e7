import json
from typing import Annotated, Any, cast

from typer import Argument, Option

from shardfmt.cli.arguments import AsJson, Split, Version
from shardfmt.cli.display import counted, say, say_table, size
from shardfmt.errors import UsageError


def plan(
    folders: Annotated[list[str], Argument(metavar="DIR...", help="A dataset, or several to mix.")],
    world_size: Annotated[int, Option(min=1, metavar="N", help="The number of ranks.")],
    batch_size: Annotated[int, Option(min=1, metavar="N", help="The rows in a rank's batch.")],
    seq_len: Annotated[
        int | None,
        Option(metavar="N", help="Pack rows of N tokens. Without it, a row is a sample."),
    ] = None,
    strategy: Annotated[
        str | None, Option(metavar="NAME", help="best-fit (the default), in-order or concat.")
    ] = None,
    pad: Annotated[
        bool, Option("--pad", help="Pad each sample to --seq-len; do not pack.")
    ] = False,
    overlong: Annotated[
        str | None, Option(metavar="POLICY", help="split, truncate, drop or error.")
    ] = None,
    max_samples: Annotated[
        int | None, Option(metavar="N", help="The most samples in a packed row.")
    ] = None,
    column: Annotated[str | None, Option(metavar="NAME", help="The column of tokens.")] = None,
    loss_mask: Annotated[
        str | None, Option(metavar="NAME", help="A column that is 0 for tokens without a label.")
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="NAME", help="A column that is not to decide labels.")
    ] = None,
    shuffle: Annotated[
        bool, Option(help="Unlike StreamingDataset, plan shuffles by default.")
    ] = True,
    seed: Annotated[int, Option(metavar="N", help="It can change the costs, but no count.")] = 0,
    tail: Annotated[str, Option(metavar="NAME", help="pad, fill or drop.")] = "pad",
    lanes: Annotated[int | None, Option(metavar="N", help="As in StreamingDataset.")] = None,
    replication: Annotated[int, Option(metavar="N", help="Ranks that share each batch.")] = 1,
    window_size: Annotated[
        str | None, Option(metavar="SIZE", help="The data shuffled together.  [default: 32MiB]")
    ] = None,
    weight: Annotated[
        list[float] | None, Option(metavar="W", help="In a mix: one for each DIR, in order.")
    ] = None,
    by: Annotated[
        str, Option(metavar="UNIT", help="What the weights mean: samples, tokens or repeats.")
    ] = "samples",
    store: Annotated[
        bool, Option("--store", help="Keep the count of rows beside the dataset, for all ranks.")
    ] = False,
    split: Split = None,
    version: Version = None,
    as_json: AsJson = False,
) -> None:
    """Show the steps, fill and costs of an epoch on a cluster, without launching it."""
    from shardfmt.batch.pipeline import Pipeline
    from shardfmt.plan.cluster import Cluster, without_replicas
    from shardfmt.plan.layouts import Layout, Pack, Pad
    from shardfmt.plan.mix import Mix
    from shardfmt.plan.planner import Order
    from shardfmt.plan.state import Position
    from shardfmt.plan.windows import WINDOW_SIZE
    from shardfmt.read.opening import open_reader

    given = {
        "strategy": strategy,
        "overlong": overlong,
        "max_samples": max_samples,
        "column": column,
        "loss_mask": loss_mask,
        "ignore": ignore,
    }
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    layout: Layout = None
    if pad and settings.keys() & {"strategy", "max_samples"}:
        raise UsageError("--strategy and --max-samples apply to packing. Leave them or --pad out.")
    if pad:
        layout = Pad(seq_len, **settings)
    elif seq_len is not None:
        layout = Pack(seq_len, **settings)
    elif settings:
        raise UsageError(f"--{next(iter(settings)).replace('_', '-')} needs --seq-len.")

    cluster = Cluster.of(batch_size, tail, lanes)
    order = Order.of(shuffle, seed, window_size or WINDOW_SIZE)
    mix = None
    if weight or len(folders) > 1:
        if len(weight or ()) != len(folders):
            raise UsageError("To plan a mix, pass one --weight for each dataset, in their order.")
        mix = Mix(dict(enumerate(weight or ())), by=cast(Any, by))
    pipeline = Pipeline(
        [open_reader(each, split, None, version) for each in folders], mix, layout, order
    )
    share = cluster.share(pipeline.blend, Position(), *without_replicas(0, world_size, replication))
    summary = pipeline.summary(share)
    stored = pipeline.store_plans() if store else []
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        say_table(_lines(summary, shuffle))
    if store:
        done = f"Stored {', '.join(stored)}" if stored else "Nothing to store: totals suffice here."
        say(done, error=as_json)
    for message in pipeline.warnings(share):
        say(f"Warning: {message}", error=True)


def _lines(summary: dict[str, Any], shuffle: bool) -> list[tuple[str, str]]:
    def count(key: str, noun: str) -> str:
        return counted(summary[key], noun)

    def example(key: str) -> str:
        if not (found := summary["examples"].get(key)):
            return ""
        source = f" of {found['source']}" if "sources" in summary else ""
        return f", such as sample {found['sample']}{source}"

    tokens = "" if summary["tokens"] is None else f", {count('tokens', 'token')}"
    dropped = [f"{count('dropped_rows', 'row')} at the tail"] if summary["dropped_rows"] else []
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
    order = "shuffled" if shuffle else "in order"
    read = f"{size(summary['bytes_read_per_rank'])} of {size(summary['dataset_bytes'])}"
    return [
        ("Data", count("samples", "sample") + tokens),
        ("Rows", f"{summary['rows']:,}, {order}, in {count('lanes', 'lane')}"),
        ("Steps a rank", f"{summary['steps_per_rank']:,} ({count('rows_per_rank', 'row')})"),
        *([] if summary["fill"] is None else [("Fill", f"{summary['fill']:.2%}")]),
        ("Filler", f"{count('filler_rows', 'row')} in all"),
        ("Read a rank", read),
        ("Memory a rank", f"about {size(summary['memory_per_rank'])}"),
        *((source["source"], _share(source)) for source in summary.get("sources", ())),
        ("Dropped", "; ".join(dropped) or "nothing"),
        *training,
    ]


def _share(source: dict[str, Any]) -> str:
    tokens = "" if source["token_share"] is None else f", {source['token_share']:.1%} of tokens"
    return f"{source['sample_share']:.1%} of samples{tokens}, {source['repeats']:.3g} repeats"
