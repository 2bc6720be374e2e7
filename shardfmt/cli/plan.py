import json
from typing import Annotated, Any

from typer import Option

from shardfmt.cli.arguments import AsJson, Folder, Split
from shardfmt.cli.display import counted, say, say_table, size
from shardfmt.errors import UsageError


def plan(
    folder: Folder,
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
    shuffle: Annotated[bool, Option(help="Plan a shuffled epoch.")] = True,
    seed: Annotated[int, Option(metavar="N", help="It can change the costs, but no count.")] = 0,
    tail: Annotated[str, Option(metavar="NAME", help="pad, fill or drop.")] = "pad",
    lanes: Annotated[int | None, Option(metavar="N", help="As in StreamingDataset.")] = None,
    replication: Annotated[int, Option(metavar="N", help="Ranks that share each batch.")] = 1,
    window_size: Annotated[
        str | None, Option(metavar="SIZE", help="The data shuffled together.  [default: 32MiB]")
    ] = None,
    split: Split = None,
    as_json: AsJson = False,
) -> None:
    """Show the steps, fill and costs of an epoch on a cluster, without launching it."""
    from shardfmt.plan.cluster import Cluster, without_replicas
    from shardfmt.plan.layouts import Layout, Pack, Pad
    from shardfmt.plan.planner import Order
    from shardfmt.plan.state import Position
    from shardfmt.plan.summary import cost_warning, summarise
    from shardfmt.plan.windows import WINDOW_SIZE
    from shardfmt.read.feed import Feed
    from shardfmt.read.reader import open_reader

    given = {
        "strategy": strategy,
        "overlong": overlong,
        "max_samples": max_samples,
        "column": column,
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
    feed = Feed(open_reader(folder, split, cache=None), layout, order)
    share = cluster.share(feed.plan, Position(), *without_replicas(0, world_size, replication))
    summary = summarise(feed.plan, share)
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        say_table(_lines(summary, shuffle))
    if warning := cost_warning(feed.plan, share):
        say(f"Warning: {warning}", error=True)


def _lines(summary: dict[str, Any], shuffle: bool) -> list[tuple[str, str]]:
    def count(key: str, noun: str) -> str:
        return counted(summary[key], noun)

    tokens = "" if summary["tokens"] is None else f", {count('tokens', 'token')}"
    dropped = [f"{count('dropped_rows', 'row')} at the tail"] if summary["dropped_rows"] else []
    if summary["dropped_samples"]:
        dropped.append(f"{count('dropped_samples', 'sample')} ({count('dropped_tokens', 'token')})")
    if summary["truncated_samples"]:
        dropped.append(
            f"{count('dropped_tokens', 'token')} from {count('truncated_samples', 'sample')}"
        )
    if summary["empty_samples"]:
        dropped.append(f"{count('empty_samples', 'sample')} without tokens")
    order = "shuffled" if shuffle else "in order"
    read = f"{size(summary['bytes_read_per_rank'])} of {size(summary['dataset_bytes'])}"
    return [
        ("Data", count("samples", "sample") + tokens),
        ("Rows", f"{summary['rows']:,}, {order}, in {count('lanes', 'lane')}"),
        ("Steps a rank", f"{summary['steps_per_rank']:,} ({count('rows_per_rank', 'row')})"),
        *([] if summary["fill"] is None else [("Fill", f"{summary['fill']:.2%}")]),
        ("Filler", f"{count('filler_rows', 'row')} in all"),
        ("Dropped", "; ".join(dropped) or "nothing"),
        ("Read a rank", read),
        ("Memory a rank", f"about {size(summary['memory_per_rank'])}"),
    ]
