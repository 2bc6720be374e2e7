"""The keys by which a record keeps a turn out of the loss. Each training tool has its own."""

import functools
import re
from typing import Any

from shardfmt.converters.findings import Finding
from shardfmt.converters.tokens.chat.turns import Turn, is_reply
from shardfmt.errors import RecordError

_OFF_WHEN_FALSE = {
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "train_on", "do_train", "learn"),
    *("has_loss", "compute_loss", "calculate_loss"),
}
_OFF_WHEN_TRUE = {"masked", "ignore", "ignore_loss", "no_loss", "skip_loss"}
_FLAGS = _OFF_WHEN_FALSE | _OFF_WHEN_TRUE | {"mask"}
_AS_TEXT = {"true": True, "false": False, "1": 1, "0": 0}
_SOUNDS_LIKE_FLAG = re.compile(r"(?<![a-z])(train|loss|mask|weight)", re.IGNORECASE)

_AMBIGUOUS_MASK = Finding(
    "with a turn's key 'mask', which tools read in opposite ways",
    "true and 0 were taken to switch a reply off, and false and 1 to leave it on. "
    "Rename the key to 'masked' or 'loss_mask' with --map (map=) to say which you mean.",
)


def switched_off(turns: list[Turn], findings: set[Finding]) -> set[int]:
    """The numbers of the replies that a flag switches off. It adds what it cannot obey."""
    off = set()
    for number, turn in enumerate(turns):
        if type(content := turn.get("content")) is list:
            keys = (key for part in content if type(part) is dict for key in part)
            findings.update(_not_obeyed(key, "a part") for key in keys if _is_about_loss(key))
        if turn.get("label") is False and is_reply(turn):
            findings.add(_not_obeyed("label", "a reply"))
        for key in filter(_is_about_loss, turn) if len(turn) > 2 else ():
            weight = _weight(number, key, turn[key])
            if not is_reply(turn):
                if weight and key != "mask":
                    findings.add(_not_a_reply(key))
            elif weight == 0:
                off.add(number)
            elif weight != 1:
                findings.add(_not_obeyed(key, "a reply"))
            if key == "mask" and weight is not None:
                findings.add(_AMBIGUOUS_MASK)
    return off


def _weight(number: int, key: str, value: Any) -> float | None:
    """The weight that a flag gives its turn; None if it is not understood."""
    if key == "weight" and isinstance(value, str):
        raise RecordError(
            f"has a bad turn {number + 1}: its weight is the text {value!r:.60}, not the number 0 "
            "or 1. Fix the record."
        )
    if isinstance(value, str):
        value = _AS_TEXT.get(value.lower())
    if key not in _FLAGS or not isinstance(value, int | float):
        return None
    is_inverse = key in _OFF_WHEN_TRUE or (key == "mask" and isinstance(value, bool))
    return float(not value if is_inverse else value)


@functools.lru_cache(maxsize=256)
def _is_about_loss(key: Any) -> bool:
    return key in _FLAGS or bool(_SOUNDS_LIKE_FLAG.search(str(key)))


def _not_obeyed(key: str, where: str) -> Finding:
    return Finding(
        f"with {key!r:.60} in {where}, which has no effect on what is trained",
        "A reply is trained on whole or not at all. To switch one off, give it "
        '"weight": 0 with --map (map=).',
    )


def _not_a_reply(key: str) -> Finding:
    return Finding(
        f"with {key!r} switched on in a turn that is not the assistant's",
        "Such turns are not trained on, unless you pass --train-on all (train_on=).",
    )
