"""`Pack` and `Pad`: how samples of tokens become rows."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

from shardfmt import options
from shardfmt.errors import UsageError

Overlong = Literal["split", "truncate", "drop", "error"]
Attention = Literal["cu_seqlens", "flash", "segment_ids", "causal_mask", "bidirectional_mask"]
Limit = int | Mapping[str, int] | None

PACKS_ONE_COLUMN = (
    "A packed row holds one column of tokens, since a model could not tell which samples of two "
    "packed rows belong together.\nUse Pad for them all, or choose one with Pack(..., column=)."
)


@dataclass(frozen=True)
class Pack:
    """A layout that puts several samples in each row of `seq_len` tokens.

    It wastes almost nothing on padding, but the model must keep a row's samples apart: see
    `check_model`. A batch has `input_ids`, `position_ids`, which restart with each sample, and
    unshifted `labels`.

    A column with one number for each token is packed beside the tokens. It is padded with 0, or
    with -100 if it holds integers and is named "label" or ends in "_labels". Any other column that
    the dataset's `columns` name gives a list for each row, which is empty for filler.

    Args:
        strategy: "best-fit" keeps samples whole and fills rows best. "in-order" keeps them whole
            and in order. "concat" joins them and cuts anywhere.
        overlong: What to do with a sample that is longer than a row: "split" it, "truncate" it,
            "drop" it, or raise an "error" when the dataset is made.
        max_samples: The most stored samples in a row. An attention kernel sees the padding as
            one more, and each sequence of a sample that was packed elsewhere.
        balance: Even out the cost of attention among the ranks in each step.
        keys: Which of "input_ids", "position_ids" and "labels" to build; by default all.
        attention: Also mark the samples' bounds for attention: with "cu_seqlens" for a
            variable-length kernel, "flash" for the same under the names that transformers takes,
            "segment_ids" for FlexAttention, or a float 4D "causal_mask" or "bidirectional_mask".
        mask_dtype: The type of such a mask, as a torch type or its name. Give the model's.
        with_index: Add `__index__`, each token's sample, which is -1 on padding.
        column: The column of tokens, or the field that it was tokenised from; by default
            "input_ids", "tokens" or "token_ids".
        pad_id: The pad token; by default the dataset's, or 0 if it declares none.
        loss_mask: A column with a flag for each token, of which 0 means "no label". Columns named
            "completion_mask", "assistant_masks" or "loss_mask" count without being named.
        ignore: Columns that are not to decide labels, positions or bounds, whatever their names.
    """

    seq_len: int
    _: KW_ONLY
    strategy: Literal["best-fit", "in-order", "concat"] = "best-fit"
    overlong: Overlong = "split"
    max_samples: int | None = None
    balance: bool = False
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
        columns = options.names("column", self.column) or (None,)
        if len(columns) > 1:
            raise UsageError(f"Pack was given {options.quoted(columns)}. {PACKS_ONE_COLUMN}")
        object.__setattr__(self, "column", columns[0])
        if "attention_mask" in (options.names("keys", self.keys) or ()):
            raise UsageError(
                "Pack builds no 2D attention_mask: given one, models ignore position_ids and "
                "attend across samples. Leave it out of keys, or pass attention= for a 4D mask."
            )
        _check(self, ["input_ids", "position_ids", "labels"])
        if self.max_samples is not None:
            object.__setattr__(self, "max_samples", options.whole("max_samples", self.max_samples))
        object.__setattr__(self, "mask_dtype", str(self.mask_dtype).removeprefix("torch."))
        options.choice("mask_dtype", self.mask_dtype, ["float32", "bfloat16", "float16", "float64"])
        if self.attention is not None:
            options.choice("attention", self.attention, get_args(Attention))
            if self.keys and "position_ids" not in self.keys:
                raise UsageError("attention is worked out from position_ids. Add them to keys.")


@dataclass(frozen=True)
class Pad:
    """A layout that gives each sample a row, padded to `length` or to the longest in its batch.

    It suits any model, but the padding costs time. `group_by_length` or a `Budget` reduces it. A
    batch has `input_ids` and `attention_mask`, and `labels` if the data has labels or a mask.

    A sample may have several columns of tokens, such as `chosen` and `rejected`. Each is padded on
    its own, under keys such as `chosen_input_ids`. `length` and `max_length` then apply to each
    column. Give a dict instead to set limits column by column.

    Other lists of numbers that the dataset's `columns` name are never cut. If they differ in
    length, they are padded, and get a `<name>_mask` unless they are "labels" or "label":

    - "labels", "label", and integers whose name ends in "_labels" are padded with -100.
    - Floats, booleans, and names that end in "mask", "masks", "position_ids" or "token_type_ids"
      are padded with 0.
    - Any other integers are padded with the pad token.

    Args:
        multiple_of: Round the batch's width up to a multiple of this.
        max_length: Pad to the batch's longest, but treat samples beyond this as overlong.
        overlong: What to do with a sample that is longer than `length` or `max_length`: raise an
            "error", or "truncate", "drop" or "split" it.
        group_by_length: Sort every 1,024 rows by length, to save padding. A number replaces 1,024.
        keys: Which of "input_ids", "attention_mask", "position_ids" and "labels" to build. By
            default the first two, and "labels" if the dataset has them or a mask for them.
        with_index: Add `__index__`, each row's sample, which is -1 for filler.
        mark_filler: Give filler a float label of -100 too, for a loss that sees nothing but the
            labels. By default it is a copy of a real one, since no loss skips -100.0 by itself.
        column: The column of tokens or several, or the fields that they were tokenised from. By
            default all that were tokenised, or else "input_ids", "tokens" or "token_ids".
        target: The column of tokens to deliver as `labels`, for an encoder-decoder model. By
            default it is the one named "labels", or if `column` is not given, "target".
        pad_id: The pad token; by default the dataset's, or 0 if it declares none.
        loss_mask: A column with a flag for each token, of which 0 means "no label". Columns named
            "completion_mask", "assistant_masks" or "loss_mask" count without being named.
        ignore: Columns that are not to decide labels, positions or bounds, whatever their names.
    """

    length: Limit = field(default=None, hash=False)
    _: KW_ONLY
    multiple_of: int = 1
    max_length: Limit = field(default=None, hash=False)
    overlong: Overlong = "error"
    group_by_length: bool | int = False
    keys: Sequence[str] | None = None
    with_index: bool = False
    mark_filler: bool = False
    column: str | Sequence[str] | None = None
    target: str | None = None
    pad_id: int | None = None
    loss_mask: str | None = None
    ignore: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "multiple_of", options.whole("multiple_of", self.multiple_of))
        _check(self, ["input_ids", "attention_mask", "position_ids", "labels"])
        if not isinstance(self.group_by_length, bool):
            options.whole("group_by_length", self.group_by_length)
        for name in ("length", "max_length"):
            object.__setattr__(self, name, self._checked_limit(name, getattr(self, name)))
        if self.length and self.max_length:
            raise UsageError("Pass length for a fixed width or max_length for a limit, not both.")
        if not isinstance(self.column, str):
            object.__setattr__(self, "column", options.names("column", self.column))
        if self.column == ():
            raise UsageError("column is empty. Name the columns of tokens, or leave it out.")
        if not isinstance(self.target, str | None):
            raise UsageError(f"target must be the name of a column, not {self.target!r:.60}.")

    @property
    def _width(self) -> int | None:
        """The fixed width, if one number gives it."""
        return self.length if isinstance(self.length, int) else None

    @property
    def _limit(self) -> int | None:
        """The length beyond which tokens are overlong, if one number gives it."""
        return self.max_length if isinstance(self.max_length, int) else self._width

    def _checked_limit(self, name: str, limit: Limit) -> Limit:
        def checked(name: str, value: int) -> int:
            if (number := options.whole(name, value)) % self.multiple_of:
                raise UsageError(
                    f"A length of {number} is not a multiple of {self.multiple_of}. "
                    "Change it, or multiple_of."
                )
            return number

        if not isinstance(limit, Mapping):
            return None if limit is None else checked(name, limit)
        options.names(f"The keys of {name}", list(limit))
        return {key: checked(f"{name}[{key!r}]", value) for key, value in limit.items()} or None


Layout = Pack | Pad | None


def _check(layout: Pack | Pad, keys: list[str]) -> None:
    options.choice("overlong", layout.overlong, ["split", "truncate", "drop", "error"])
    if layout.pad_id is not None:
        object.__setattr__(layout, "pad_id", options.whole("pad_id", layout.pad_id, 0))
    object.__setattr__(layout, "keys", options.names("keys", layout.keys))
    object.__setattr__(layout, "ignore", options.names("ignore", layout.ignore) or ())
    if not isinstance(layout.loss_mask, str | None):
        raise UsageError(f"loss_mask must be the name of a column, not {layout.loss_mask!r:.60}.")
    if layout.keys == ():
        raise UsageError(f"keys is empty. Choose from {options.quoted(keys)}.")
    for key in layout.keys or ():
        options.choice("Each of keys", key, keys)
