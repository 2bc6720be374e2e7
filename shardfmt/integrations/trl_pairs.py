"""Rows of `chosen` and `rejected` tokens as the examples that TRL's own collators take."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from shardfmt.batch.pipeline import Pipeline
from shardfmt.batch.token_names import tokenised_columns
from shardfmt.errors import UsageError
from shardfmt.format.arrays import Array, Flags
from shardfmt.format.label_columns import IGNORE, LABELS, PADDING
from shardfmt.format.token_columns import IMAGES, INPUT_IDS, ids_of
from shardfmt.integrations.trl_trainers import kind_of

_MARGIN = "margin"
_CLOSING_TOKENS = 4
"""A chat template may write a few untrained tokens, such as a newline, after the last reply."""


@dataclass(frozen=True)
class PairExamples:
    """Turns a row of `Pad` into an example.

    `RewardTrainer` takes two whole sequences. `DPOTrainer` takes their shared prompt, and what
    follows it in each. Both gather a value for each row from all ranks, so filler cannot be left
    out. It becomes a pair of equal sequences, which moves no gradient.
    """

    splits_prompt: bool = False
    max_length: int | None = None
    """The trainer's own limit, with which its own pipeline would have dropped pairs."""

    @classmethod
    def for_trainer(cls, trainer: Any, args: Any, pipeline: Pipeline) -> "PairExamples":
        """`args` are the trainer's, which it does not yet hold while it is being made."""
        _check(pipeline, args)
        is_dpo = kind_of(trainer) == "preferences"
        has_margins = any(_MARGIN in reader.schema.names for reader in pipeline.readers)
        if has_margins and not is_dpo and _MARGIN not in pipeline.keys:
            warnings.warn(
                "The dataset has a 'margin', which RewardTrainer gets only if you pass "
                'StreamingDataset(..., columns=["margin"]).',
                stacklevel=2,
            )
        return cls(splits_prompt=is_dpo, max_length=args.max_length)

    def __call__(self, row: Mapping[str, Any]) -> dict[str, Any]:
        chosen, rejected = _sequence(row, "chosen"), _sequence(row, "rejected")
        self._warn_if_overlong(max(len(chosen.tokens), len(rejected.tokens)))
        if self.splits_prompt:
            return _with_prompt_apart(chosen, rejected)
        example = {"chosen_ids": chosen.tokens.tolist(), "rejected_ids": rejected.tokens.tolist()}
        return example | ({_MARGIN: float(row[_MARGIN])} if _MARGIN in row else {})

    def _warn_if_overlong(self, length: int) -> None:
        if self.max_length is not None and length > self.max_length:
            effect = "cuts them short" if self.splits_prompt else "does not drop them"
            warnings.warn(
                f"Some pairs are longer than the trainer's max_length of {self.max_length:,}, "
                f"which {effect}. Set it to None, and limit them with Pad(max_length=, overlong=).",
                stacklevel=2,
            )


@dataclass(frozen=True)
class _Sequence:
    tokens: Array
    is_trained: Flags | None
    """None if the record does not say."""


def _sequence(row: Mapping[str, Any], side: str) -> _Sequence:
    """One side of a pair without its padding, after the prompt if that is stored apart."""

    def unpadded(field: str, key: str) -> Array:
        is_real = np.asarray(row[f"{field}_{PADDING}"]) != 0
        values: Array = np.asarray(row[f"{field}_{key}"])[is_real]
        return values

    tokens = unpadded(side, INPUT_IDS)
    is_trained = unpadded(side, LABELS) != IGNORE if f"{side}_{LABELS}" in row else None
    if f"prompt_{INPUT_IDS}" not in row:
        return _Sequence(tokens, is_trained)
    prompt = unpadded("prompt", INPUT_IDS)
    own = np.ones(len(tokens), bool) if is_trained is None else is_trained
    return _Sequence(np.append(prompt, tokens), np.append(np.zeros(len(prompt), bool), own))


def _with_prompt_apart(chosen: _Sequence, rejected: _Sequence) -> dict[str, Any]:
    if np.array_equal(chosen.tokens, rejected.tokens):
        # Nothing is to be scored, but TRL's loss needs a sequence of two tokens.
        return {"prompt_ids": chosen.tokens[:1].tolist() * 2, "chosen_ids": [], "rejected_ids": []}
    start = _prompt_length(chosen, rejected)
    for side in (chosen, rejected):
        if side.is_trained is not None and not side.is_trained[start:-_CLOSING_TOKENS].all():
            warnings.warn(
                "DPOTrainer scores all of a pair from the reply in which its sides first differ. "
                "In some pairs that includes masked tokens, such as further prompts.",
                stacklevel=2,
            )
    return {
        "prompt_ids": chosen.tokens[:start].tolist(),
        "chosen_ids": chosen.tokens[start:].tolist(),
        "rejected_ids": rejected.tokens[start:].tolist(),
    }


def _prompt_length(chosen: _Sequence, rejected: _Sequence) -> int:
    """The tokens before the reply in which two sequences first differ.

    Without masks to show where replies start, it is all that the two have in common.
    """
    shortest = min(len(chosen.tokens), len(rejected.tokens))
    differs = np.append(chosen.tokens[:shortest] != rejected.tokens[:shortest], True)
    common = int(differs.argmax())
    if chosen.is_trained is None or rejected.is_trained is None:
        return common
    untrained = np.flatnonzero(~(chosen.is_trained[:common] & rejected.is_trained[:common]))
    return int(untrained[-1]) + 1 if len(untrained) else common


def refuse_precomputing() -> NoReturn:
    raise UsageError(
        "precompute_ref_log_probs adds columns to a dataset, which a stream cannot take. Leave it "
        "off, and the reference model runs in each step."
    )


def _check(pipeline: Pipeline, args: Any) -> None:
    if getattr(args, "precompute_ref_log_probs", False):
        refuse_precomputing()
    for reader in pipeline.readers:
        where = reader.store.location
        if f"prompt_{INPUT_IDS}" in pipeline.keys and ids_of("prompt") in tokenised_columns(reader):
            raise UsageError(
                f"The prompts of {where} were tokenised as texts of their own, with their own "
                'start and end tokens. Convert with prompt_field="prompt" and '
                'completion_field=["chosen", "rejected"].'
            )
        if IMAGES in reader.schema.names:
            raise UsageError(
                f"{where} has {IMAGES!r}, which TRL's collators for pairs of tokens would not "
                "give to the model. Use a StreamingDataLoader in a loop of your own."
            )
