"""The names of the columns that tokenising makes.

One field becomes `input_ids`, with the mask `__loss_mask__`. Of several fields, `chosen` becomes
`chosen_ids`, with the mask `__chosen_loss_mask__`. Tokens without a mask are all trained on.
"""

from shardfmt.format.types import LOSS_MASK

INPUT_IDS = "input_ids"
IMAGES = "images"
"""The images of a chat, in the order of their placeholders."""


def ids_of(field: str) -> str:
    """The column with the tokens of one field among several."""
    return f"{field}_ids"


def field_of(column: str) -> str:
    """The reverse of `ids_of`."""
    return column.removesuffix("_ids")


def mask_of(column: str) -> str:
    """The column that says which of this column's tokens are trained on."""
    return LOSS_MASK if column == INPUT_IDS else f"__{field_of(column)}_loss_mask__"


def is_mask(name: str) -> bool:
    """Whether `mask_of` gives this name for some column."""
    return name.startswith("__") and name.endswith("_loss_mask__")
