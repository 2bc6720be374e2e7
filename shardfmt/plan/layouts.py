"""`Pack` and `Pad`: how samples of tokens become rows."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from shardfmt import options
from shardfmt.errors import UsageError

Overlong = Literal["split", "truncate", "drop", "error"]
Attention = Literal["cu_seqlens", "flash", "segment_ids", "causal_mask", "bidirectional_mask"]


@dataclass(frozen=True)
class Pack:
    """Put several samples in each row of `seq_len` tokens.

    Args:
        strategy: "best-fit" keeps samples whole and fills rows best. "in-order" keeps them whole
            and in order. "concat" joins them and cuts anywhere.
        overlong: What happens to a sample longer than a row.
        max_samples: The most samples in a row.
        keys: Which of "input_ids", "position_ids" and "labels" to build; by default all.
        attention: Also mark the samples' bounds for attention: with "cu_seqlens" for a
            variable-length kernel, "flash" for the same under the names that transformers takes,
            "segment_ids" for FlexAttention, or a float 4D "causal_mask" or "bidirectional_mask".
        mask_dtype: The type of such a mask, as a torch type or its name. Give the model's.
        with_index: Add `__index__`, each token's sample, which is -1 on padding.
        column: The column of tokens; by default "input_ids", "tokens" or "token_ids".
        pad_id: The pad token; by default the dataset's, or 0 if it was tokenised elsewhere.
        loss_mask: A column with a flag for each token, of which 0 means "no label". Columns named
            "completion_mask", "assistant_masks" or "loss_mask" count without being named.
        ignore: Columns that are not to decide labels, positions or bounds, whatever their names.
    """

    seq_len: int
    _: KW_ONLY
    strategy: Literal["best-fit", "in-order", "concat"] = "best-fit"
    overlong: Overlong = "split"
    max_samples: int | None = None
    keys: Sequence[str] | None = None
    attention: Attention | None = None
    mask_dtype: Any = "float32"
    with_index: bool = False
    column: str | None = None
    pad_id: int | None = None
    loss_mask: str | None = None
    ignore: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "seq_len", options.whole("seq_len", self.seq_len))
        options.choice("strategy", self.strategy, ["best-fit", "in-order", "concat"])
        if "attention_mask" in (options.names("keys", self.keys) or ()):
            raise UsageError(
                "Pack builds no 2D attention_mask: given one, models ignore position_ids and "
                "attend across samples. Leave it out of keys, or pass attention= for a 4D mask."
            )
        _check(self, ["max_samples"], ["input_ids", "position_ids", "labels"])
        object.__setattr__(self, "mask_dtype", str(self.mask_dtype).removeprefix("torch."))
        options.choice("mask_dtype", self.mask_dtype, ["float32", "bfloat16", "float16", "float64"])
        if self.attention is not None:
            options.choice("attention", self.attention, get_args(Attention))
            if self.keys and "position_ids" not in self.keys:
                raise UsageError("attention is worked out from position_ids. Add them to keys.")


@dataclass(frozen=True)
class Pad:
    """Give each sample a row, padded to `length` or else to the longest in its batch.

    Args:
        multiple_of: Round the batch's width up to a multiple of this.
        max_length: Pad to the batch's longest, but treat samples beyond this as overlong.
        overlong: What happens to a sample longer than `length` or `max_length`.
        group_by_length: Sort each 1,024 rows, or as many as given, by length, to save padding.
        keys: Which of "input_ids", "attention_mask", "position_ids" and "labels" to build. By
            default the first two, and "labels" if the dataset has them or a mask for them.
        with_index: Add `__index__`, each row's sample, which is -1 for filler.
        mark_filler: Give filler a float label of -100 too, for a loss that sees nothing but the
            labels. By default it is a copy of a real one, since no loss skips -100.0 by itself.
        column: The column of tokens; by default "input_ids", "tokens" or "token_ids".
        pad_id: The pad token; by default the dataset's, or 0 if it was tokenised elsewhere.
        loss_mask: A column with a flag for each token, of which 0 means "no label". Columns named
            "completion_mask", "assistant_masks" or "loss_mask" count without being named.
        ignore: Columns that are not to decide labels, positions or bounds, whatever their names.
    """

    length: int | None = None
    _: KW_ONLY
    multiple_of: int = 1
    max_length: int | None = None
    overlong: Overlong = "error"
    group_by_length: bool | int = False
    keys: Sequence[str] | None = None
    with_index: bool = False
    mark_filler: bool = False
    column: str | None = None
    pad_id: int | None = None
    loss_mask: str | None = None
    ignore: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "multiple_of", options.whole("multiple_of", self.multiple_of))
        _check(
            self,
            ["length", "max_length"],
            ["input_ids", "attention_mask", "position_ids", "labels"],
        )
        if not isinstance(self.group_by_length, bool):
            options.whole("group_by_length", self.group_by_length)
        if self.length and self.max_length:
            raise UsageError("Pass length for a fixed width or max_length for a limit, not both.")
        if (limit := self.length or self.max_length) and limit % self.multiple_of:
            raise UsageError(
                f"A length of {limit} is not a multiple of {self.multiple_of}. "
                "Change it, or multiple_of."
            )


Layout = Pack | Pad | None


def _check(layout: Pack | Pad, sizes: list[str], keys: list[str]) -> None:
    options.choice("overlong", layout.overlong, ["split", "truncate", "drop", "error"])
    for name, least in {**dict.fromkeys(sizes, 1), "pad_id": 0}.items():
        if (value := getattr(layout, name)) is not None:
            object.__setattr__(layout, name, options.whole(name, value, least))
    object.__setattr__(layout, "keys", options.names("keys", layout.keys))
    object.__setattr__(layout, "ignore", options.names("ignore", layout.ignore) or ())
    if not isinstance(layout.loss_mask, str | None):
        raise UsageError(f"loss_mask must be the name of a column, not {layout.loss_mask!r:.60}.")
    if layout.keys == ():
        raise UsageError(f"keys is empty. Choose from {options.quoted(keys)}.")
    for key in layout.keys or ():
        options.choice("Each of keys", key, keys)
