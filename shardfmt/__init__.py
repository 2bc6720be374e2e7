"""Convert datasets to indexed shards, and stream equal, packed batches to every PyTorch rank.

The names in `__all__` are the public API; every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardfmt.errors import DamageError, InputError, ShardfmtError, StorageError, UsageError

if TYPE_CHECKING:
    from shardfmt.converters.convert import convert
    from shardfmt.plan.layouts import Pack, Pad
    from shardfmt.plan.mix import Mix
    from shardfmt.read.dataset import Dataset, open
    from shardfmt.read.opening import versions
    from shardfmt.storage.cache import Cache
    from shardfmt.stream.dataset import StreamingDataset
    from shardfmt.stream.loader import StreamingDataLoader
    from shardfmt.stream.loss import lm_loss
    from shardfmt.write.gc import gc
    from shardfmt.write.merge import merge
    from shardfmt.write.writer import Writer

__version__ = "0.1.0"

__all__ = [
    "Cache",
    "DamageError",
    "Dataset",
    "InputError",
    "Mix",
    "Pack",
    "Pad",
    "ShardfmtError",
    "StorageError",
    "StreamingDataLoader",
    "StreamingDataset",
    "UsageError",
    "Writer",
    "convert",
    "gc",
    "lm_loss",
    "merge",
    "open",
    "versions",
]

# Imported on first use: torch takes seconds to load, and only streaming needs it.
_MODULES = {
    "Cache": "storage.cache",
    "Dataset": "read.dataset",
    "Mix": "plan.mix",
    "Pack": "plan.layouts",
    "Pad": "plan.layouts",
    "StreamingDataLoader": "stream.loader",
    "StreamingDataset": "stream.dataset",
    "Writer": "write.writer",
    "convert": "converters.convert",
    "gc": "write.gc",
    "lm_loss": "stream.loss",
    "merge": "write.merge",
    "open": "read.dataset",
    "versions": "read.opening",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardfmt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardfmt.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
