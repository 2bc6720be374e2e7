"""Telling which kind of token file a file is."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from posixpath import basename, splitext

from shardfmt.converters.files.content import Content
from shardfmt.converters.formats.format import Format, Rank
from shardfmt.converters.formats.token_files import flat, megatron
from shardfmt.converters.formats.token_files.flat import FlatFile
from shardfmt.converters.formats.token_files.megatron import MegatronFile
from shardfmt.converters.options import Options
from shardfmt.converters.source import File, Source, probe
from shardfmt.errors import DeniedError, InputError, NotFoundError

DATA, INDEX = ".bin", ".idx"

_INDEX_SIGNATURES = (megatron.SIGNATURE, megatron.OLD_SIGNATURE)
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz")


def holds_tokens(content: Content, suggested: str | None, options: Options) -> bool:
    """Whether the options, or an index beside the file, show that it holds tokens.

    The content cannot show it, since bare tokens can start like any format.
    """
    if options.token_type and suggested in ("tokens", None):
        return True
    index = _partner(content, DATA, INDEX)
    return index is not None and index[1].startswith(_INDEX_SIGNATURES)


def each_corpus_once(sources: list[Source]) -> list[Source]:
    """The sources, without a second copy of any Megatron corpus.

    A folder or a glob names both files of a Megatron corpus, and each stands for the pair.
    """
    pairs = [each for each in sources if isinstance(each, MegatronFile)]
    named = {each.name for each in pairs if not each.is_named_by_index}
    spare = {id(each) for each in pairs if each.is_named_by_index and each.name in named}
    return [each for each in sources if id(each) not in spare]


def _sources(content: Content, options: Options) -> Sequence[Source]:
    file = content.file
    if options.tokenizer is not None:
        raise InputError(
            f"{file.shown} holds tokens already. Leave out --tokenizer (tokenizer=), and give the "
            "ids of the end and pad tokens with --eos-token and --pad-token."
        )
    if not file.shown.lower().endswith(_COMPRESSED):  # A token may look like gzip's signature.
        content = replace(content, compression=None, _heads={})
    if file.shown.endswith(INDEX) or content.head().startswith(_INDEX_SIGNATURES):
        if (data := _partner(content, INDEX, DATA)) is None:
            raise InputError(
                f"{file.shown} is only an index. Put the corpus's two files side by side, "
                f"unpacked, as NAME{DATA} and NAME{INDEX}."
            )
        return [MegatronFile.of(data[0], file, options, is_named_by_index=True)]
    index = _partner(content, DATA, INDEX)
    if index and (index[1].startswith(_INDEX_SIGNATURES) or not options.token_type):
        return [MegatronFile.of(file, index[0], options, is_named_by_index=False)]
    return [FlatFile.of(content, options)]


def _partner(content: Content, own: str, other: str) -> tuple[File, bytes] | None:
    """For a file with the ending `own`: its namesake with the `other`, and how that starts."""
    stem, ending = splitext(basename(content.file.shown))
    if ending == own and content.folder is not None:
        with suppress(NotFoundError, DeniedError):
            return probe(content.folder.child(stem + other), len(megatron.SIGNATURE))
    return None


def _recognises(content: Content, suggested: str | None) -> bool:
    return content.head().startswith((*_INDEX_SIGNATURES, *flat.SIGNATURES))


TOKENS = Format(_sources, endings=(DATA, INDEX, ".npy"), rank=Rank.TOKENS, recognises=_recognises)
