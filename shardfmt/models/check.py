"""`check_model`: whether a model treats packed samples as it treats them alone."""

import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, get_args

import numpy as np
import torch

from shardfmt.errors import UsageError
from shardfmt.models.probe import Batch, Probe
from shardfmt.models.releases import outdated_library
from shardfmt.plan.layouts import Attention, Pack
from shardfmt.torch.attention import with_attention

# Two rows, since transformers' flash attention reads bounds from positions only in a batch of one.
_LENGTHS = ((3, 7, 6), (4, 1, 11))
_WIDTH = sum(_LENGTHS[0])
_WATCHED = slice(3, 10)
"""A sample of the first row, with a neighbour on either side."""
_EARLY = 3
"""That sample's first tokens, which only a bidirectional model lets the later ones move."""


def check_model(
    model: torch.nn.Module,
    layout: Pack | None = None,
    *,
    prepare: Callable[[Batch], Batch] | None = None,
    **inputs: Any,
) -> None:
    """Check that a model treats packed samples as it treats each sample alone.

    A few short samples are run both ways. It raises a `UsageError`, with a fix that it has tried,
    if a sample's outputs move with its neighbours, if they differ from its outputs alone, or if the
    mask looks the wrong way. In 16 bits, packed and unpacked outputs may differ by a few percent
    before it objects. The test for leaks is far sharper, as it compares batches of one shape.

    The model gets the keys that its `forward` takes, and its first output must have a value for
    each token. Its mode, its settings and the random state are left as they were. It gets
    `use_cache=False` unless `inputs` say otherwise, with a warning if your loop would need that
    too.

    Args:
        layout: The `Pack` that you train with. Its `attention` and `mask_dtype` matter here.
        prepare: What your loop does to a batch before `model(**batch)`.
        **inputs: What else your loop passes to the model.
    """
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"check_model needs a torch Module, not a {type(model).__name__}.")
    if layout is not None and not isinstance(layout, Pack):
        raise UsageError(f"Only packed rows can leak: layout must be a Pack, not {layout!r}.")
    probe = Probe(model)
    if getattr(probe.config, "is_encoder_decoder", False):
        raise UsageError(
            f"{type(probe.model).__name__} has an encoder and a decoder, and Pack does not keep "
            "their samples apart. Give each sample a row with Pad."
        )
    feeding = _Feeding(layout or Pack(_WIDTH), prepare, probe.without_cache | inputs)
    with probe.evaluating():
        trial = _Trial(probe, feeding)
        if fault := trial.fault(feeding):
            name = type(probe.model).__name__
            advice = [_way_out(trial, feeding, probe), outdated_library(probe.model)]
            raise UsageError("\n".join([f"{name} {fault}.", *filter(None, advice)]))
        if getattr(probe.config, "use_cache", False) and trial.fault(
            replace(feeding, inputs=inputs)
        ):
            warnings.warn(
                f"{type(probe.model).__name__} keeps packed samples apart only without its cache. "
                "Pass use_cache=False with each batch, or set model.config.use_cache = False. "
                "Trainer does so itself, but not with model_init or inside a wrapper.",
                stacklevel=2,
            )
    _warn_of_window(probe.config, layout)


@dataclass(frozen=True)
class _Feeding:
    """A way to turn packed rows into a model's arguments."""

    layout: Pack
    prepare: Callable[[Batch], Batch] | None
    inputs: Batch
    offset: int = 0

    def batch(self, tokens: torch.Tensor, lengths: tuple[tuple[int, ...], ...] = _LENGTHS) -> Batch:
        batch = {"input_ids": tokens.clone()}
        if "position_ids" in (self.layout.keys or ["position_ids"]):
            positions = [[place for length in row for place in range(length)] for row in lengths]
            batch["position_ids"] = torch.tensor(positions, device="cpu") + self.offset
        batch = with_attention(batch, self.layout)
        return self.inputs | dict(self.prepare(batch) if self.prepare else batch)


class _Trial:
    """Some samples, and the model's outputs for each alone."""

    def __init__(self, probe: Probe, feeding: _Feeding) -> None:
        self._probe = probe
        self._tokens, self._others = probe.tokens(2, len(_LENGTHS), _WIDTH)
        samples = [s[None] for s in self._tokens.flatten().split([*_LENGTHS[0], *_LENGTHS[1]])]
        self._alone = torch.cat([self._unpacked(sample, feeding) for sample in samples])
        self._other_end = self._tokens.clone()
        late = slice(_WATCHED.start + _EARLY, _WATCHED.stop)
        self._other_end[0, late] = self._others[0, late]
        moved = self._unpacked(self._other_end[:1, _WATCHED], feeding)
        self._look_ahead = _change(moved[:_EARLY], self._alone[_WATCHED][:_EARLY])

    def fault(self, feeding: _Feeding) -> str | None:
        epsilon = self._probe.epsilon
        try:
            packed = self._probe.outputs(feeding.batch(self._tokens))
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            return f"fails on a packed batch, with {type(error).__name__}: {str(error).rstrip('.')}"
        if not packed.isfinite().all():
            return "gives NaN or infinite outputs on a packed batch"
        neighbours, other_row = self._others.clone(), self._others.clone()
        neighbours[0, _WATCHED], neighbours[1] = self._tokens[0, _WATCHED], self._tokens[1]
        other_row[0] = self._tokens[0]
        # Another row moves a sample only by rounding, as where experts get other numbers of tokens.
        leak, rounding = (
            _change(self._probe.outputs(feeding.batch(tokens))[0, _WATCHED], packed[0, _WATCHED])
            for tokens in (neighbours, other_row)
        )
        noise = max(4 * rounding, epsilon / 16, 1e-5)
        if leak > noise:
            return (
                f"leaks across samples: other tokens in the same row moved a sample's outputs by "
                f"{_percent(leak)}"
            )
        if _is_masked(feeding.layout):
            moved = self._probe.outputs(feeding.batch(self._other_end))[0, _WATCHED]
            look_ahead = _change(moved[:_EARLY], packed[0, _WATCHED][:_EARLY])
            if look_ahead > max(noise, 8 * self._look_ahead):
                return "is causal, but the mask lets its tokens see later ones"
            if self._look_ahead > max(noise, 8 * look_ahead):
                return "is bidirectional, but the mask hides later tokens from it"
        # The median, since rounding alone can send a few tokens to other experts.
        change = statistics.median(map(_change, packed.flatten(0, 1), self._alone))
        if change > epsilon**0.5 / 2:
            return (
                f"gives packed samples other outputs than unpacked ones, by {_percent(change)}, "
                "so it gets other positions or another mask than it would make itself"
            )
        return None

    def _unpacked(self, sample: torch.Tensor, feeding: _Feeding) -> torch.Tensor:
        # Left to number the positions itself, a model shows whether ours are the ones it expects.
        if self._probe.needs_only_tokens() and self._probe.config is not None:
            outputs = self._probe.outputs(feeding.inputs | {"input_ids": sample})
        else:
            outputs = self._probe.outputs(feeding.batch(sample, ((sample.numel(),),)))
        if outputs.shape[:2] != sample.shape:
            raise UsageError(
                f"{type(self._probe.model).__name__} gives outputs of shape {tuple(outputs.shape)} "
                f"for tokens of shape {tuple(sample.shape)}. Packing needs an output for each "
                "token.\nGive each sample a row with Pad, or check the model without its head."
            )
        return outputs[0]


def _is_masked(layout: Pack) -> bool:
    return layout.attention in ("causal_mask", "bidirectional_mask")


def _change(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def _percent(share: float) -> str:
    return np.format_float_positional(100 * share, 2, fractional=False, trim="-") + "%"


def _way_out(trial: _Trial, given: _Feeding, probe: Probe) -> str:
    """The least change that has been tried and works."""
    offsets = [0] if probe.padding_index is None else [0, probe.padding_index + 1]
    caches = [given.inputs]
    if given.inputs.get("use_cache"):
        caches.insert(0, given.inputs | {"use_cache": False})
    kinds = dict.fromkeys([given.layout.attention, None, *get_args(Attention)])
    for kind, offset, inputs in product(kinds, offsets, caches):
        layout = Pack(_WIDTH, attention=kind, mask_dtype=probe.dtype)
        feeding = _Feeding(layout, given.prepare, inputs, offset)
        if trial.fault(feeding) is None:
            return f"It is right if you {' and '.join(_changes(given, feeding))}."
    return (
        "Neither position_ids nor any of Pack's attention= forms mends that. Give each sample a "
        "row with Pad(group_by_length=True)."
    )


def _changes(old: _Feeding, new: _Feeding) -> list[str]:
    changes, kind = [], new.layout.attention
    if old.layout.keys and "position_ids" not in old.layout.keys:
        changes.append("keep position_ids among Pack's keys")
    is_retyped = _is_masked(new.layout) and new.layout.mask_dtype != old.layout.mask_dtype
    if kind != old.layout.attention or is_retyped:
        dtype = f", mask_dtype={new.layout.mask_dtype!r}" if is_retyped else ""
        changes.append(f"use Pack(..., attention={kind!r}{dtype})")
    if new.offset:
        changes.append(
            f'add {new.offset} to batch["position_ids"], in your loop and in prepare=, since its '
            f"positions start at {new.offset}"
        )
    if new.inputs is not old.inputs:
        changes.append("pass use_cache=False")
    return changes


def _warn_of_window(config: Any, layout: Pack | None) -> None:
    """The rows of the trial are too short to show it."""
    window = getattr(config, "sliding_window", None)
    if layout and _is_masked(layout) and isinstance(window, int) and window < layout.seq_len:
        warnings.warn(
            f"A 4D mask replaces the model's sliding window of {window} tokens, so longer samples "
            "get other outputs than they would alone.",
            stacklevel=3,
        )
