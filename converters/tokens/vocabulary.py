"""Loading a tokeniser into plain values, so that workers need neither `transformers` nor a hub."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

import msgspec

from shardfmt import options
from shardfmt.converters.tokens.encoder import ByteEncoder, Encoder, encoder_of
from shardfmt.errors import UsageError
from shardfmt.format.checksums import digest
from shardfmt.format.manifest import Tokenizer
from shardfmt.format.token_columns import INPUT_IDS

BYTES_EOS, BYTES_PAD = 256, 257

Ends = tuple[list[int], list[int]]
"""The special tokens before a text, and those after it."""


@dataclass(frozen=True)
class Vocabulary:
    """A tokeniser, with all that Hugging Face keeps beside it."""

    name: str
    definition: str | None
    """A `tokenizers` tokeniser as JSON; None for the built-in `bytes`."""
    eos_id: int | None = None
    pad_id: int | None = None
    tokens: dict[str, Any] = field(default_factory=dict)
    """The texts of the special tokens by role, such as `bos_token`."""
    chat_template: str | dict[str, str] | None = None
    unknown_id: int | None = None
    """The token that stands for text which the vocabulary cannot spell."""
    splits_specials: bool = False
    """Whether a special token's text is encoded like any other text."""
    sanitizes_chats: bool = False
    """Whether transformers would encode it so inside a chat's turns."""
    target_frame: Ends | None = None
    """What a tokeniser for translation, such as NLLB's, puts round a text of its `tgt_lang`."""

    @classmethod
    def load(cls, tokenizer: Any) -> "Vocabulary":
        """From "bytes", a Hugging Face name, folder or tokenizer.json, or a loaded tokeniser."""
        if tokenizer == "bytes":
            return cls("bytes", None, BYTES_EOS, BYTES_PAD)
        if isinstance(tokenizer, str | os.PathLike):
            name, tokenizer = os.fspath(tokenizer), _load(os.fspath(tokenizer))
        else:
            name = getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not hasattr(backend, "to_str"):
            raise UsageError(
                f"{name} is not a fast Hugging Face tokeniser. Pass one that is, or tokenise the "
                "text yourself into an input_ids column."
            )
        if os.path.exists(name):  # A dataset's bytes must not depend on where it was made.
            name = os.path.basename(os.path.abspath(name))
        parts = msgspec.json.decode(backend.to_str(), type=dict[str, msgspec.Raw])
        return cls(
            name,
            msgspec.json.encode(parts | {"truncation": None, "padding": None}).decode(),
            eos_id=getattr(tokenizer, "eos_token_id", None),
            pad_id=getattr(tokenizer, "pad_token_id", None),
            tokens=dict(getattr(tokenizer, "special_tokens_map", {})),
            chat_template=getattr(tokenizer, "chat_template", None),
            unknown_id=_unknown_id(backend, parts["model"]),
            splits_specials=bool(
                getattr(tokenizer, "split_special_tokens", backend.encode_special_tokens)
            ),
            sanitizes_chats=bool(getattr(tokenizer, "sanitize_control_tokens", False)),
            target_frame=_target_frame(tokenizer),
        )

    @property
    def encoder(self) -> Encoder | ByteEncoder:
        if self.definition is None:
            return ByteEncoder()
        return encoder_of(self.definition, self.splits_specials)

    def fingerprint(self) -> str:
        """A digest of what each id means. Datasets must share it to be used together."""
        if isinstance(encoder := self.encoder, ByteEncoder):
            return digest(b'"bytes"')
        ids = encoder.ids
        return digest(json.dumps({token: ids[token] for token in sorted(ids)}).encode())

    def for_manifest(self, eos: str | int | None, pad: str | int | None) -> Tokenizer:
        """The manifest's note of this tokeniser. The user's `eos` and `pad` replace its own."""
        ids = {chr(code): code for code in range(128)} | {"": BYTES_PAD}
        if isinstance(encoder := self.encoder, Encoder):
            ids = encoder.ids
        size = max(ids.values()) + 1

        def token_id(option: str, token: str | int | None, *own: int | None) -> int | None:
            if token is None:
                return next((each for each in own if each is not None), None)
            found = ids.get(token) if isinstance(token, str) else options.whole(option, token, 0)
            if found is None or found >= size or token == "":
                raise UsageError(
                    f"{option} is {token!r}, which is not a token of {self.name}. "
                    f"Pass one token's text, or an id below {size}."
                )
            return found

        eos_id = token_id("eos_token", eos, self.eos_id, *self.frame()[1][-1:])
        if eos_id is None:
            raise UsageError(f"{self.name} has no end token. Pass --eos-token (eos_token=).")
        pad_id = token_id("pad_token", pad, self.pad_id)
        return Tokenizer(
            self.name,
            self.fingerprint(),
            INPUT_IDS,
            size,
            eos_id,
            eos_id if pad_id is None else pad_id,
        )

    def frame(self) -> Ends:
        """The special tokens that the tokeniser puts before and after a text."""
        if isinstance(encoder := self.encoder, ByteEncoder):
            return [], []
        for text in ("a", *encoder.ids):
            probe = encoder.reference.encode(text)
            if ends := _ends(probe.ids, probe.special_tokens_mask):
                return ends
        return [], []

    def bos_id(self) -> int | None:
        """The start token: the one that the tokeniser names, or else puts before a text."""
        if isinstance(encoder := self.encoder, Encoder) and "bos_token" in self.tokens:
            return encoder.ids.get(str(self.tokens["bos_token"]))
        return next(iter(self.frame()[0]), None)

    def required_bos_id(self) -> int:
        if (found := self.bos_id()) is None:
            raise UsageError(f"{self.name} has no start token. Leave out --add-bos (add_bos=).")
        return found

    def text_of(self, token: int) -> str | None:
        if isinstance(encoder := self.encoder, ByteEncoder):
            return chr(token) if token < 128 else None
        return str(encoder.reference.id_to_token(token))

    def specials(self) -> list[str]:
        """The texts of all special tokens."""
        if isinstance(encoder := self.encoder, ByteEncoder):
            return []
        added = encoder.reference.get_added_tokens_decoder()
        return [token.content for _, token in sorted(added.items()) if token.special]


def _ends(ids: list[int], is_added: list[int]) -> Ends | None:
    """None if the text has no token of its own."""
    own = [place for place, added in enumerate(is_added) if not added]
    return (ids[: own[0]], ids[own[-1] + 1 :]) if own else None


def _target_frame(tokenizer: Any) -> Ends | None:
    if not getattr(tokenizer, "tgt_lang", None):
        return None
    probe = tokenizer(text_target="a", return_special_tokens_mask=True)
    return _ends(probe["input_ids"], probe["special_tokens_mask"])


class _Model(msgspec.Struct):
    """Unigram models give their unknown token's id, and the others its text."""

    unk_id: int | None = None
    unk_token: str | None = None


def _unknown_id(backend: Any, model: msgspec.Raw) -> int | None:
    named = msgspec.json.decode(model, type=_Model)
    return backend.token_to_id(named.unk_token) if named.unk_token else named.unk_id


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
