"""Hugging Face's datasets and builders. Only a program that has imported `datasets` gets here."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import datasets
from datasets.table import table_cast

from shardfmt.converters.formats.generators import Generated, guarded
from shardfmt.converters.formats.huggingface.dataset import DatasetSource
from shardfmt.converters.formats.huggingface.features import (
    class_labels_of,
    record_chunks,
    table_chunks,
)
from shardfmt.converters.rerun.builder_inputs import BuilderFiles
from shardfmt.converters.rerun.code_hash import state_of
from shardfmt.converters.source import Chunk, Source
from shardfmt.converters.user_code import FAULTS, explained
from shardfmt.errors import InputError
from shardfmt.storage.store import Store

# Through these, a stream's shards one after another give what the whole does.
_READERS = ("ExamplesIterable", "ArrowExamplesIterable")
_NEUTRAL = ("FormattedExamplesIterable", "RebatchedArrowExamplesIterable", "SelectColumnsIterable")
_MAPPERS = ("MappedExamplesIterable", "FilteredExamplesIterable")


def dataset_source(data: Any, skip_bad_rows: bool, out: Store | None = None) -> Source:
    """A `Dataset` or an `IterableDataset` as a source.

    A stream is divided by its shards only if they give the same records apart as together. They may
    not if it is shuffled, cut, joined, split by node, at a later epoch, mapped in batches or with
    indices, or has a function that keeps state.
    """
    if isinstance(data, datasets.Dataset):
        if data.format["type"] == "custom":
            warnings.warn("A dataset's transform is not applied. Pass it as map=.", stacklevel=2)
        return DatasetSource(data.with_format("arrow"))
    layers, features = list(_layers(data._ex_iterable)), data.features
    position = epoch, start, node = data.epoch, data._starting_state_dict, data._distributed
    if not any(type(layer).__name__ in _MAPPERS for layer in layers) and data.features:
        data = data.decode(False)  # Images and sounds then keep their bytes.
    is_whole = any(position) or not all(map(_is_by_row, layers)) or state_of(data._ex_iterable)
    count = 1 if is_whole else data.num_shards
    plain = data.with_format(None)  # A copy, which has forgotten where the stream stands.
    plain.set_epoch(epoch)
    plain._starting_state_dict = start
    read = functools.partial(_read_stream, plain, features, count, skip_bad_rows)
    code = data._ex_iterable, data.features, epoch, start, node, getattr(data, "_shuffling", None)
    files = BuilderFiles.of([getattr(layer, "kwargs", None) for layer in layers], (), out)
    return Generated("the stream", read, range(count), code, files, class_labels_of(features))


def builder_splits(builder: Any, skip_bad_rows: bool, out: Store) -> dict[str | None, Generated]:
    """A source for each split of a Hugging Face builder.

    Each split is one unit, since a generator may carry a count from one file to the next.
    """
    kind = type(builder)
    downloads = datasets.DownloadManager(
        dataset_name=builder.dataset_name,
        data_dir=builder.config.data_dir,
        base_path=builder.base_path,
        download_config=datasets.DownloadConfig(
            cache_dir=builder._cache_downloaded_dir,
            token=builder.token,
            storage_options=builder.storage_options,
        ),
    )
    try:
        splits = builder._split_generators(downloads)
    except FAULTS as error:
        raise InputError(f"{kind.__name__} cannot list its splits: {explained(error)}") from error
    # Unpickling a builder imports its module by name, which a worker may not have.
    read = functools.partial(_read_split, kind, vars(builder), skip_bad_rows)
    usual = datasets.DatasetBuilder.__init__.__code__.co_names  # Caches' paths, and a token.
    own = {name: value for name, value in vars(builder).items() if name not in usual}
    code = kind, builder.config_id, vars(builder.config), builder.info.features, own
    labels = class_labels_of(builder.info.features)
    found: dict[str | None, Generated] = {}
    for split in splits:
        units = [split.gen_kwargs]
        files = BuilderFiles.of(units, own, out)
        found[str(split.name)] = Generated(kind.__name__, read, units, code, files, labels)
    return found


def _read_split(
    kind: type, state: dict[str, Any], skip_bad_rows: bool, arguments: dict[str, Any], name: str
) -> Iterator[Chunk]:
    builder: Any = object.__new__(kind)
    vars(builder).update(state)
    features = builder.info.features
    if isinstance(builder, datasets.ArrowBasedBuilder):
        first = 1
        for _, table in guarded(lambda: builder._generate_tables(**arguments), name):
            table = table_cast(table, features.arrow_schema) if features else table
            yield from table_chunks(table, name, range(first, first + len(table)))
            first += len(table)
        return
    records = guarded(lambda: (r for _, r in builder._generate_examples(**arguments)), name)
    yield from record_chunks(records, features, name, skip_bad_rows)


def _read_stream(
    data: Any, features: Any, count: int, skip_bad_rows: bool, number: int, name: str
) -> Iterator[Chunk]:
    records = guarded(lambda: data.shard(count, number) if count > 1 else data, name)
    return record_chunks(records, features, name, skip_bad_rows)


def _layers(layer: Any) -> Iterator[Any]:
    yield layer
    for inner in getattr(layer, "ex_iterables", None) or [getattr(layer, "ex_iterable", None)]:
        if inner is not None:
            yield from _layers(inner)


def _is_by_row(layer: Any) -> bool:
    name = type(layer).__name__
    if name in _MAPPERS:
        return not (layer.batched or layer.with_indices)
    return name in _READERS + _NEUTRAL
