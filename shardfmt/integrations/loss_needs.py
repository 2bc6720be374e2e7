"""What the loss of a Trainer's model asks of a batch, as far as its config tells."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardfmt.batch.pipeline import Pipeline
from shardfmt.format.label_columns import TARGETS

_FOR_ENCODER_DECODERS = (
    "Convert with text_field=[SOURCE, TARGET], and pass layout=Pad(target=TARGET)."
)


@dataclass(frozen=True)
class LossNeeds:
    """The kind of a trainer's model and loss."""

    is_encoder_decoder: bool
    """Whether the model writes one text from another, as T5 does."""
    counts_every_label: bool
    """Whether the model's own loss takes -100 for a target, as that of a regression does."""
    decoder_inputs: Callable[..., torch.Tensor] | None
    """Makes them from the labels, if the trainer keeps those from the model."""

    @classmethod
    def of(cls, trainer: Any) -> "LossNeeds":
        model = trainer.accelerator.unwrap_model(trainer.model)
        config = getattr(model, "config", None)
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        is_encoder_decoder = bool(shift and getattr(config, "is_encoder_decoder", False))
        problem = getattr(config, "problem_type", None)
        regresses = getattr(config, "num_labels", None) == 1
        keeps_labels = trainer.label_smoother is not None or trainer.compute_loss_func is not None
        return cls(
            is_encoder_decoder,
            regresses or problem in ("regression", "multi_label_classification"),
            shift if is_encoder_decoder and keeps_labels else None,
        )

    def check(self, pipeline: Pipeline) -> None:
        """Warn of a layout's batches that an encoder-decoder model cannot learn from."""
        if not self.is_encoder_decoder or pipeline.layout is None:
            return
        for reader in pipeline.readers:
            if reader.manifest.made_with.get("prompt_field"):
                warnings.warn(
                    f"{reader.store.location} has each prompt and its completion in one sequence, "
                    f"so the model's encoder sees the answer. {_FOR_ENCODER_DECODERS}",
                    stacklevel=2,
                )
        if set(pipeline.keys).isdisjoint(TARGETS):
            warnings.warn(
                f"The batches have no 'labels' for the model's decoder. {_FOR_ENCODER_DECODERS}",
                stacklevel=2,
            )
