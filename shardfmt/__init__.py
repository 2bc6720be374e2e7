"""Convert datasets to indexed shards, and stream equal, packed batches to every PyTorch rank.

The names in `__all__` are the public API; every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardfmt.errors import DamageError, InputError, ShardfmtError, StorageError, UsageError

if TYPE_CHECKING:
    from shardfmt.converters.builder import Builder
    from shardfmt.converters.convert import convert
    from shardfmt.integrations.accelerate import AccelerateLoader
    from shardfmt.integrations.huggingface import TrainerMixin
    from shardfmt.integrations.lightning import LightningCallback
    from shardfmt.integrations.streaming import StreamingDataLoader, StreamingDataset
    from shardfmt.models.check import check_model
    from shardfmt.models.collator import LMCollator
    from shardfmt.models.loss import global_count, lm_loss, masked_loss, real_mask
    from shardfmt.plan.budget import Budget
    from shardfmt.plan.layouts import Pack, Pad
    from shardfmt.plan.mix import Mix
    from shardfmt.read.dataset import Dataset, open
    from shardfmt.read.opening import versions
    from shardfmt.storage.cache import Cache
    from shardfmt.write.gc import gc
    from shardfmt.write.merge import merge
    from shardfmt.write.writer import Writer

__version__ = "0.2.0"

__all__ = [
    "AccelerateLoader",
    "Budget",
    "Builder",
    "Cache",
    "DamageError",
    "Dataset",
    "InputError",
    "LMCollator",
    "LightningCallback",
    "Mix",
    "Pack",
    "Pad",
    "ShardfmtError",
    "StorageError",
    "StreamingDataLoader",
    "StreamingDataset",
    "TrainerMixin",
    "UsageError",
    "Writer",
    "check_model",
    "convert",
    "gc",
    "global_count",
    "lm_loss",
    "masked_loss",
    "merge",
    "open",
    "real_mask",
    "versions",
]

# Imported on first use: torch takes seconds to load, and only streaming needs it.
_MODULES = {
    "AccelerateLoader": "integrations.accelerate",
    "Budget": "plan.budget",
    "Builder": "converters.builder",
    "Cache": "storage.cache",
    "Dataset": "read.dataset",
    "LMCollator": "models.collator",
    "LightningCallback": "integrations.lightning",
    "Mix": "plan.mix",
    "Pack": "plan.layouts",
    "Pad": "plan.layouts",
    "StreamingDataLoader": "integrations.streaming",
    "StreamingDataset": "integrations.streaming",
    "TrainerMixin": "integrations.huggingface",
    "Writer": "write.writer",
    "check_model": "models.check",
    "convert": "converters.convert",
    "gc": "write.gc",
    "global_count": "models.loss",
    "lm_loss": "models.loss",
    "masked_loss": "models.loss",
    "merge": "write.merge",
    "open": "read.dataset",
    "real_mask": "models.loss",
    "versions": "read.opening",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardfmt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardfmt.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
