"""Which of TRL's trainers take our data, and what each of them needs of a dataset."""

import warnings
from typing import Any, Literal

from shardfmt.batch.pipeline import Pipeline
from shardfmt.errors import UsageError
from shardfmt.format.label_columns import LABELS, MASKS, PADDING
from shardfmt.format.token_columns import INPUT_IDS

Kind = Literal["tokens", "preferences", "rewards", "prompts"]

_KINDS: dict[str, Kind] = {
    "SFTTrainer": "tokens",
    "DPOTrainer": "preferences",
    "RewardTrainer": "rewards",
    "GRPOTrainer": "prompts",
    "RLOOTrainer": "prompts",
}
_PAIRS = (
    'pairs of tokens. Convert with prompt_field="prompt", completion_field=["chosen", "rejected"] '
    'and a tokeniser, and pass layout=Pad(). For stored tokens, pass Pad(column=["chosen", '
    '"rejected"]), with "prompt" too if that is stored apart.'
)
_NEEDS: dict[Kind, str] = {
    "tokens": "rows of one column of tokens. Pass layout=Pack(...) or Pad().",
    "preferences": _PAIRS,
    "rewards": _PAIRS,
    "prompts": "plain samples with a 'prompt'. Convert without a tokeniser, and pass no layout.",
}


def kind_of(trainer: Any) -> Kind:
    """What a trainer of TRL, or of a subclass, trains on."""
    for each in type(trainer).__mro__:
        if each.__module__.startswith("trl.") and each.__name__ in _KINDS:
            return _KINDS[each.__name__]
    raise UsageError(
        f"{type(trainer).__name__} cannot take a StreamingDataset. Of TRL's trainers, these can: "
        f"{', '.join(_KINDS)}."
    )


def holds_pairs(pipeline: Pipeline) -> bool:
    keys = {f"{side}_{key}" for side in ("chosen", "rejected") for key in (INPUT_IDS, PADDING)}
    return pipeline.layout is not None and keys <= set(pipeline.keys)


def check_suits(trainer: Any, pipeline: Pipeline) -> None:
    kind = kind_of(trainer)
    if kind == "prompts":
        suits = pipeline.layout is None
    elif kind == "tokens":
        suits = pipeline.layout is not None and not holds_pairs(pipeline)
    else:
        suits = holds_pairs(pipeline)
    if not suits:
        raise UsageError(f"{type(trainer).__name__} needs {_NEEDS[kind]}")
    if pipeline.budget is not None and kind != "tokens":
        raise UsageError(
            f"{type(trainer).__name__} needs equally many rows on all ranks, so it cannot take a "
            "Budget. Pass a number of rows as batch_size."
        )
    if pipeline.steps is not None and kind == "prompts":
        raise UsageError(
            f"{type(trainer).__name__} cannot take a run by steps. Leave out the dataset's steps, "
            "and set max_steps in the trainer's arguments."
        )
    if kind == "tokens":
        warn_of_unused_labels(pipeline)


def warn_of_unused_labels(pipeline: Pipeline) -> None:
    """`SFTTrainer` labels every token of a row that has no labels, whatever its record says."""
    if pipeline.layout is None or LABELS in pipeline.keys:
        return
    for reader in pipeline.readers:
        stored = (name for name in (LABELS, *MASKS) if name in reader.manifest.lists)
        if name := next((each for each in stored if each not in pipeline.layout.ignore), None):
            warnings.warn(
                f"{name!r} in {reader.store.location} is not obeyed, and all tokens are trained "
                "on. Add 'labels' to the layout's keys.",
                stacklevel=2,
            )
