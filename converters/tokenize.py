"""Replacing a column of text with its tokens."""

import functools
import json
import os
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from shardfmt import options
from shardfmt.errors import RecordError, UsageError
from shardfmt.format import arrays, types
from shardfmt.format.checksums import digest
from shardfmt.format.manifest import Tokenizer
from shardfmt.format.to_python import to_python

COLUMN = "input_ids"

_BYTES_EOS, _BYTES_PAD = 256, 257


@dataclass(frozen=True)
class Tokenizing:
    """All that a worker needs to tokenise, without `transformers` or the network."""

    facts: Tokenizer
    definition: str | None
    """A `tokenizers` tokeniser as JSON; None for the built-in `bytes`."""
    add_eos: bool
    text_field: str
    keep_text: bool

    def apply(self, samples: pa.StructArray) -> pa.StructArray:
        fields = arrays.split_struct(samples)
        if COLUMN in fields and self.text_field != COLUMN:
            raise RecordError(
                f"there is a column {COLUMN!r} already. Leave out the tokeniser to use it as it "
                "is, or rename it."
            )
        lengths, tokens = self._encode(self._texts(fields, len(samples)))
        if self.add_eos:
            tokens = np.insert(tokens, np.cumsum(lengths), self.facts.eos_id)
            lengths = lengths + 1
        if not self.keep_text:
            fields.pop(self.text_field, None)
        kind = pa.list_(pa.int64())
        fields[COLUMN] = arrays.join_list(kind, lengths, arrays.from_numpy(tokens), None)
        return arrays.join_struct(fields, len(samples))

    def _texts(self, fields: dict[str, pa.Array], count: int) -> pa.Array:
        texts = fields.get(self.text_field, pa.nulls(count))
        if not types.is_text(texts.type) or texts.null_count:
            for row, value in enumerate(to_python(texts)):
                if fault := self._fault(value, fields):
                    raise RecordError(f"{self.text_field!r} {fault}", row)
            return pa.array(to_python(texts), pa.large_string())
        return texts

    def _fault(self, value: Any, fields: dict[str, pa.Array]) -> str | None:
        if self.text_field not in fields:
            known = options.quoted(name for name in fields if name != types.ID)
            return f"is missing. Pass --text-field (text_field=) with one of {known}."
        if value is None:
            return "is missing or null. Give the record a text, or remove it."
        if not isinstance(value, str):
            return f"is of type {type(value).__name__}, but the tokeniser needs text."
        try:
            value.encode()
        except UnicodeEncodeError as error:
            return f"has half of a surrogate pair at character {error.start + 1}. Remove it."
        return None

    def _encode(self, texts: pa.Array) -> tuple[arrays.Ints, arrays.Ints]:
        if self.definition is None:
            data = texts.cast(pa.large_binary()).to_pylist()
            tokens = np.frombuffer(b"".join(data), np.uint8).astype(np.int64)
        else:
            encodings = _backend(self.definition).encode_batch_fast(texts.to_pylist())
            data = [encoding.ids for encoding in encodings]
            tokens = np.fromiter(chain.from_iterable(data), np.int64)
        return np.fromiter(map(len, data), np.int64), tokens


def load_tokenizer(
    tokenizer: Any, eos: str | int | None, pad: str | int | None, text_field: str, keep_text: bool
) -> Tokenizing:
    """`tokenizer` is "bytes", a Hugging Face name, folder or tokenizer.json, or a loaded one."""
    ending: list[int] = []
    if tokenizer == "bytes":
        name, definition, size = "bytes", None, _BYTES_PAD + 1
        lookup: Any = {chr(code): code for code in range(128)}.get
        own_eos, own_pad = _BYTES_EOS, _BYTES_PAD
    else:
        name, definition, own_eos, own_pad = _hugging_face(tokenizer)
        backend = _backend(definition)
        lookup, size = backend.token_to_id, max(backend.get_vocab().values()) + 1
        probe = backend.encode("a")
        ending = probe.ids[-1:] if probe.special_tokens_mask[-1:] == [1] else []

    def token_id(option: str, token: str | int) -> int:
        found = lookup(token) if isinstance(token, str) else options.whole(option, token, 0)
        if found is None or found >= size:
            raise UsageError(
                f"{option} is {token!r}, which is not a token of {name}. "
                f"Pass one token's text, or an id below {size}."
            )
        return int(found)

    eos_id = _first(None if eos is None else token_id("eos_token", eos), own_eos, *ending)
    if eos_id is None:
        raise UsageError(f"{name} has no end token. Pass --eos-token (eos_token=).")
    pad_id = _first(None if pad is None else token_id("pad_token", pad), own_pad)
    facts = Tokenizer(
        name=name,
        fingerprint=_fingerprint(definition),
        column=COLUMN,
        vocab_size=size,
        eos_id=eos_id,
        pad_id=eos_id if pad_id is None else pad_id,
    )
    # BERT and T5 end each text with their end token by themselves.
    return Tokenizing(facts, definition, ending != [eos_id], text_field, keep_text)


def _hugging_face(tokenizer: Any) -> tuple[str, str, Any, Any]:
    """A tokeniser's name, its definition, and its own end and pad ids where it has them."""
    if isinstance(tokenizer, str | os.PathLike):
        name, tokenizer = os.fspath(tokenizer), _load(os.fspath(tokenizer))
    else:
        name = getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise UsageError(
            f"{name} is not a fast Hugging Face tokeniser. Pass one that is, or tokenise the text "
            "yourself into an input_ids column."
        )
    if os.path.exists(name):  # A dataset's bytes must not depend on where it was made.
        name = os.path.basename(os.path.abspath(name))
    definition = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    eos, pad = (getattr(tokenizer, f"{role}_token_id", None) for role in ("eos", "pad"))
    return name, json.dumps(definition, sort_keys=True), eos, pad


def _load(name: str) -> Any:
    if name.startswith(("/", ".", "~")) and not os.path.exists(os.path.expanduser(name)):
        raise UsageError(f"Cannot load the tokeniser {name}: there is no such file or folder.")
    try:
        import tokenizers

        if os.path.isfile(path := os.path.expanduser(name)):
            return tokenizers.Tokenizer.from_file(path)
        import transformers

        return transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except ImportError as error:
        raise UsageError(
            f"The tokeniser {name} needs a package that is missing ({error}).\n"
            "Run `pip install transformers`, or use the built-in tokeniser, bytes."
        ) from None
    except Exception as error:  # These libraries raise every kind, plain Exception too.
        raise UsageError(
            f"Cannot load the tokeniser {name}: {error}\n"
            "Pass a Hugging Face name, a folder, a tokenizer.json, or bytes."
        ) from None


@functools.lru_cache(maxsize=1)
def _backend(definition: str) -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_str(definition)


def _fingerprint(definition: str | None) -> str:
    """Covers what each id means, which is what datasets must share to be used together."""
    vocabulary = "bytes" if definition is None else _backend(definition).get_vocab()
    return digest(json.dumps(vocabulary, sort_keys=True).encode())


def _first(*ids: int | None) -> int | None:
    return next((found for found in ids if found is not None), None)
