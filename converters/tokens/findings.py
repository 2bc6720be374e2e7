"""What tokenising can find amiss with a sample that it still converts."""

from typing import NamedTuple


class Finding(NamedTuple):
    what: str
    """A phrase that follows a count of samples. Findings are counted by it."""
    advice: str


DOUBLED_START = Finding(
    "with the start token twice",
    "The text already starts with it. Pass --add-bos (add_bos=True) to have it just once.",
)
DOUBLED_END = Finding(
    "with the end token twice",
    "The text already ends with it. Pass --add-eos (add_eos=True) to have it just once.",
)
UNKNOWN_TOKEN = Finding(
    "with text that became the tokeniser's unknown token",
    "The model never sees that text. Check with `shardfmt cat --decode`.",
)
