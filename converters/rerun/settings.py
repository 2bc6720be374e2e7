"""A call's options in the forms that manifests hold, by which a rerun knows its own dataset.

These forms are stored, so they stay as they are, whatever the options come to be called. A new
option may appear in them only when it is given.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardfmt.converters.options import Options, one_or_list
from shardfmt.converters.rerun.code_hash import code_digest
from shardfmt.format.checksums import digest

_TOKENIZER_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


def settings_of(options: Options, code: Mapping[str, str]) -> dict[str, Any]:
    """All that decides the output but the input and the tokeniser. None means "not given".

    `code` has the digests of the functions and the builder.
    """
    fields = options.schema or ()
    eos_id, pad_id = options.declared_tokens
    return {
        "format": options.format,
        "header": options.header,
        "column_names": options.column_names,
        "delimiter": options.delimiter,
        "encoding": options.encoding,
        "text_unit": options.text_unit,
        "token_type": options.token_type,
        "eos_token": eos_id,
        "pad_token": pad_id,
        "skip_bad_rows": options.skip_bad_rows or None,
        "id_fields": options.id_fields,
        "filter": code.get("filter"),
        "map": code.get("map"),
        "columns": options.columns,
        "schema": [f"{f.name}: {f.type}{'' if f.nullable else '!'}" for f in fields] or None,
        "validation": options.validation,
        "deduplicate": options.deduplicate or None,
        "shard_size": options.shard_size,
        "compression": None if options.compression == "zstd" else options.compression,
        "append": (options.intent.version or True) if options.append else None,
        "fingerprint": options.fingerprint,
        "builder": code.get("builder"),
    }


def tokens_asked(options: Options) -> str | None:
    """A digest of the tokeniser's files and options; None for a tokeniser that is loaded."""
    if not isinstance(options.tokenizer, str | os.PathLike):
        return None
    always = {
        "tokenizer": _by_content(options.tokenizer),
        "text_field": one_or_list(options.text_field),
        "keep_text": options.keep_text,
        "eos_token": options.eos_token,
        "pad_token": options.pad_token,
        "chat_field": one_or_list(options.chat_field),
        "chat_template": _by_content(options.chat_template),
        "train_on": options.train_on,
    }
    if_given = {
        "prompt_field": one_or_list(options.prompt_field),
        "completion_field": one_or_list(options.completion_field),
        "add_bos": options.add_bos,
        "add_eos": options.add_eos,
        "chat_template_kwargs": options.chat_template_kwargs,
    }
    return code_digest(always | {k: v for k, v in if_given.items() if v is not None})


def _by_content(name: Any) -> Any:
    """A local tokeniser or template as its files' digests; any other as its name."""
    if name is None or not os.path.exists(path := Path(os.path.expanduser(name))):
        return name
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix in _TOKENIZER_FILES)
        files += sorted(path.glob("additional_chat_templates/*"))
    return path.resolve().name, [digest(file.read_bytes()) for file in files if file.is_file()]
