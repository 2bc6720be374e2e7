"""Tokenising each distinct word once.

Byte-level BPE first splits a text by a pattern. With the usual patterns, no piece depends on the
text before it, and some places always start a piece: a space before a letter, and the end of a run
of letters or digits. A text that is cut at such places keeps its ids.
"""

import string
from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt.converters.tokens.flat import Tokens, utf8_of
from shardfmt.format import arrays
from shardfmt.format.arrays import Array, Ints

_MOST_WORDS, _LONGEST_WORD = 2**18, 64
_CUTS, _MAY_CUT, _STARTS_WORD = 1, 2, 3
# First bytes, in UTF-8, of characters that are neither white space nor digits: accented Latin,
# Greek, Cyrillic, Hebrew, most of Arabic, Chinese and Korean.
_OTHER_LETTERS = [*range(0xC3, 0xCA), *range(0xCE, 0xD9), *range(0xE4, 0xEA), *range(0xEB, 0xEE)]

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+%s|{_LEAD}{_UPPER}+{_LOWER}*%s"
# Those of Llama 3, Qwen, OLMo, Phi, gpt-oss and Mistral, among others.
_PATTERNS = {
    rf"{letters}|{digits}|{_SIGNS}{breaks}|\s*[\r\n]+|\s+(?!\S)|\s+"
    for letters in (
        rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+",
        _CASED % (f"{_CONTRACTIONS}?", f"{_CONTRACTIONS}?"),
        _CASED % ("", ""),
    )
    for digits in (r"\p{N}", r"\p{N}{1,3}")
    for breaks in (r"[\r\n]*", r"[\r\n/]*")
}


def steps_of(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """How a tokeniser splits a text before it looks at its vocabulary."""
    splitter = settings["pre_tokenizer"]
    return list(splitter.get("pretokenizers", [splitter])) if splitter else []


def keeps_words_apart(settings: dict[str, Any]) -> bool:
    """Whether a text's ids are sure to be those of its words, one after another."""
    steps, normalizer = steps_of(settings), settings["normalizer"]
    return (
        (not normalizer or normalizer in ({"type": "NFC"}, {"type": "Sequence", "normalizers": []}))
        and all(step["type"] == "Digits" or _is_known(step) for step in steps[:-1])
        and [step["type"] for step in steps[-1:]] == ["ByteLevel"]
        and not steps[-1]["add_prefix_space"]
        and (steps[-1]["use_regex"] or any(map(_is_known, steps)))
        and not any(token["rstrip"] or token["single_word"] for token in settings["added_tokens"])
    )


def _is_known(step: dict[str, Any]) -> bool:
    return (
        step["type"] == "Split"
        and step["pattern"].get("Regex") in _PATTERNS
        and (step["behavior"], step["invert"]) in [("Isolated", False), ("Removed", True)]
    )


class WordCache:
    """Cuts texts into words, and asks `encode` only for the words that it has not seen."""

    def __init__(self, encode: Callable[[pa.Array], Tokens], added: list[str]) -> None:
        self._encode = encode
        self._rules = _rules([token.encode() for token in added])
        self._known: dict[str, bytes] = {}

    def encode(self, texts: pa.Array) -> Tokens:
        offsets, data = utf8_of(texts)
        cuts = _cuts(offsets, data, self._rules)
        words = arrays.binary(cuts, pa.py_buffer(data)).view(pa.large_string()).dictionary_encode()
        encoded = self._ids_of(words.dictionary).take(words.indices)
        ends, ids = utf8_of(encoded.view(pa.large_string()))
        return Tokens(np.diff(ends[cuts.searchsorted(offsets)]) // 4, ids.view(np.uint32))

    def _ids_of(self, distinct: pa.Array) -> pa.Array:
        """Each word's ids as one string of bytes."""
        if len(self._known) > _MOST_WORDS:
            self._known = {}
        words = distinct.to_pylist()
        found = list(map(self._known.get, words, repeat(b"")))
        sizes = np.fromiter(map(len, found), np.int64, len(found))
        missing = np.flatnonzero(sizes == 0)
        lengths, ids = self._encode(distinct.take(arrays.from_numpy(missing)))
        sizes[missing] = lengths * 4
        data, start = ids.astype(np.uint32).tobytes(), 0
        for place, stop in zip(missing.tolist(), (lengths.cumsum() * 4).tolist(), strict=True):
            found[place], start = data[start:stop], stop
            if len(words[place]) <= _LONGEST_WORD:
                self._known[words[place]] = found[place]
        return arrays.binary(arrays.offsets_of(sizes), pa.py_buffer(b"".join(found)))


def _rules(added: list[bytes]) -> Array:
    """For each pair of bytes, whether to cut between them, and whether they start a word."""
    letters, digits = list(string.ascii_letters.encode()), list(string.digits.encode())
    # Some patterns keep a word's "'s" with it.
    signs = list(string.punctuation.replace("'", "").encode() + b" \t\r\n")
    rules = np.zeros((256, 256), np.uint8)
    rules[:, ord(" ")] = _MAY_CUT
    rules[ord(" "), letters + _OTHER_LETTERS] = _STARTS_WORD
    rules[np.ix_(letters, signs + digits)] = rules[np.ix_(digits, signs + letters)] = _CUTS
    for token in added:  # These are found before the pattern is, and must stay whole.
        rules[list(token[:-1]), list(token[1:])] = 0
        rules[ord(" "), list(token[:1])] = 0
    return rules.ravel()


def _cuts(offsets: Ints, data: Array, rules: Array) -> Ints:
    found = rules.take(data[:-1].astype(np.uint16) << 8 | data[1:])
    found[offsets[(offsets > 0) & (offsets < len(data))] - 1] = 0  # These pairs span two texts.
    is_cut = np.zeros(len(data) + 1, bool)
    is_cut[1:-1] = found == _CUTS
    is_cut[1:-2] |= (found[:-1] == _MAY_CUT) & (found[1:] == _STARTS_WORD)
    is_cut[offsets] = True
    return np.flatnonzero(is_cut)
