"""Finding the optional C extensions. Each has a twin in Python that gives the same results."""

import importlib
import os
from types import ModuleType


def load(name: str) -> ModuleType | None:
    """The extension, or None if it was not built or `SHARDFMT_KERNEL` is `numpy`."""
    if os.environ.get("SHARDFMT_KERNEL", "").lower() == "numpy":
        return None
    try:
        return importlib.import_module(name)
    except ImportError:
        return None
