"""Texts as token ids, by the fastest route that gives the ids of `tokenizers`, the reference."""

import functools
import os
import re
from collections.abc import Callable
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardfmt.converters.tokens.flat import Tokens, text_array, utf8_of
from shardfmt.converters.tokens.word_cache import WordCache, keeps_words_apart, steps_of

_Route = Callable[[pa.Array], Tokens]

# Setting the shortcuts up takes as long as the reference needs for about this many bytes.
_WORTH_SHORTCUTS = 2**19
# The reference is some 20 times slower, so it checks a short sample of every so many bytes.
_SAMPLE_SIZE, _SAMPLE_EVERY = 512, 2**18
_HARD_TEXTS = [
    "",
    "  It's 1234567.89, they'LL say:\r\n\n\t x  \n",
    "na\u00efve e\u0301 \u4e2d\u6587 \U0001f600\u00a0 \u0414\u0430 ",
]


class ByteEncoder:
    """The built-in tokeniser."""

    has_misled = False

    def encode(self, texts: pa.Array) -> Tokens:
        offsets, data = utf8_of(texts)
        return Tokens(np.diff(offsets), data)


class Encoder:
    """Turns texts into a Hugging Face tokeniser's ids, without the special tokens around them.

    The `tokenizers` library is the reference, but is slow. Shortcuts are many times as fast, and
    can only be spot-checked against it.

    1. The first 512 KiB go to the reference, as setting a shortcut up would take longer.
    2. The first shortcut that matches the reference on some hard texts is then used: fastokens, or
       a `WordCache`. A text that fastokens refuses goes to the reference.
    3. Samples of the later texts are compared too. After a mismatch, only the reference is used.
    """

    def __init__(self, definition: str, splits_specials: bool = False) -> None:
        import tokenizers

        self.reference = tokenizers.Tokenizer.from_str(definition)
        self.reference.encode_special_tokens = splits_specials
        self._definition = definition
        self._seen = 0
        self._has_taken_shortcut = False
        self.has_misled = False
        """Whether a shortcut gave a wrong id after it had been used."""

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        return dict(self.reference.get_vocab())

    def encode(self, texts: pa.Array) -> Tokens:
        ends = self._seen + utf8_of(texts)[0]
        self._seen = int(ends[-1])
        if self._seen < _WORTH_SHORTCUTS or (shortcut := self._shortcut) is None:
            return self._by_reference(texts)
        sampled = np.flatnonzero(np.diff(ends // _SAMPLE_EVERY)).tolist()
        if self._agrees(shortcut, [_sample(texts[row].as_py()) for row in sampled]):
            self._has_taken_shortcut = True
            return shortcut(texts)
        self._shortcut = None
        self.has_misled = self._has_taken_shortcut
        return self._by_reference(texts)

    @functools.cached_property
    def _shortcut(self) -> _Route | None:
        settings = msgspec.json.decode(self._definition, type=dict[str, msgspec.Raw])
        bare = msgspec.json.encode(settings | {"post_processor": None}).decode()
        if getattr(self.reference.model, "dropout", None):
            return None
        del settings["model"]
        settings = msgspec.json.decode(msgspec.json.encode(settings))
        added = [token.content for token in self.reference.get_added_tokens_decoder().values()]
        routes: list[_Route] = []
        if not any(map(_is_ambiguous, steps_of(settings))) and (fast := _fastokens(bare)):
            routes.append(functools.partial(self._by_fastokens, fast))
        if keeps_words_apart(settings):
            # fastokens is faster alone, but for a step that splits digits, which slows it tenfold.
            if routes and any(step["type"] == "Digits" for step in steps_of(settings)):
                routes.insert(0, WordCache(routes[0], added).encode)
            routes.append(WordCache(self._by_reference, added).encode)
        hard = _HARD_TEXTS + [f"a  {token}  b" for token in added]
        return next((route for route in routes if self._agrees(route, hard)), None)

    def _agrees(self, route: _Route, samples: list[str]) -> bool:
        texts = text_array(samples)
        return all(map(np.array_equal, route(texts), self._by_reference(texts)))

    def _by_reference(self, texts: pa.Array) -> Tokens:
        found = self.reference.encode_batch_fast(texts.to_pylist(), add_special_tokens=False)
        ids = [encoding.ids for encoding in found]
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        return Tokens(lengths, np.fromiter(chain.from_iterable(ids), np.uint32, lengths.sum()))

    def _by_fastokens(self, fast: Any, texts: pa.Array) -> Tokens:
        try:
            ids, offsets = fast.encode_batch_flat(texts.to_pylist())
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # It refuses some texts, and a panic in Rust is no `Exception`.
            if len(texts) < 2:
                return self._by_reference(texts)
            halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
            parts = zip(*(self._by_fastokens(fast, half) for half in halves), strict=True)
            return Tokens(*map(np.concatenate, parts))
        return Tokens(np.diff(np.frombuffer(offsets, "<i8")), np.frombuffer(ids, "<u4"))


@functools.lru_cache(maxsize=1)
def encoder_of(definition: str, splits_specials: bool) -> Encoder:
    return Encoder(definition, splits_specials)


def _sample(text: str) -> str:
    start = max(0, len(text) - _SAMPLE_SIZE) // 2
    return text[start : start + _SAMPLE_SIZE]


def _is_ambiguous(step: dict[str, Any]) -> bool:
    """The two back ends' regex engines disagree on ^ and $ at line breaks, and on [:alpha:]."""
    pattern = re.sub(r"\\.", "x", step.get("pattern", {}).get("Regex", ""))
    return bool(
        re.search(r"\[:\w+:\]", pattern) or re.search("[$^]", re.sub(r"\[.*?\]", "", pattern))
    )


def _fastokens(definition: str) -> Any:
    """None unless it is installed and supports the tokeniser."""
    if os.environ.get("TOKENIZERS_PARALLELISM") == "false":  # It has threads of its own too.
        for name in ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"):
            os.environ.setdefault(name, "1")
    try:
        import fastokens

        fast = fastokens.Tokenizer.from_json_str(definition)
    except (ImportError, ValueError):
        return None
    return fast if hasattr(fast, "encode_batch_flat") else None
