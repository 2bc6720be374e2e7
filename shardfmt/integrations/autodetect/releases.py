"""The releases whose call stacks the detection knows. In others, a rename may turn it off."""

import warnings

from shardfmt.models.releases import release_of, spelled

TESTED = {
    "accelerate": (1, 16),
    "lightning": (2, 6),
    "pytorch_lightning": (2, 6),
    "transformers": (5, 27),
    "trl": (1, 20),
}
_SUPPORTED_WAYS = {
    "accelerate": "shardfmt.AccelerateLoader or shardfmt.TrainerMixin",
    "lightning": "shardfmt.LightningCallback",
    "pytorch_lightning": "shardfmt.LightningCallback",
    "transformers": "shardfmt.TrainerMixin",
    "trl": "shardfmt.TrainerMixin",
}
_warned: set[tuple[str, tuple[int, ...]]] = set()


def warn_if_untested(*libraries: str) -> None:
    """Warn once of each of these that the program has imported in another release."""
    for library in libraries:
        found = release_of(library)
        if found and found != TESTED[library] and (library, found) not in _warned:
            _warned.add((library, found))
            warnings.warn(
                f"shardfmt finds out from the call stack how {library} reads a dataset. That is "
                f"tested with {library} {spelled(TESTED[library])}, but this is {spelled(found)}, "
                "so samples may be lost or repeated without an error. "
                f"Use {_SUPPORTED_WAYS[library]}, which is told instead.",
                stacklevel=2,
            )
