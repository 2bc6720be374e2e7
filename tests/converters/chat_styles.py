"""Chat templates in the styles of well-known models, and small tokenisers to go with them."""

import functools

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from tests.support import ROOT

SPECIALS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>"),
    *("<|eot_id|>", "<start_of_turn>", "<end_of_turn>"),
]

CHATML = r"""
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"""

TAGGED = r"""
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}
{%- else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"""

END_OUTSIDE_TAGS = TAGGED.replace("<|im_end|>{% endgeneration %}", "{% endgeneration %}<|im_end|>")

# It has no loop over the turns themselves, so only its prefixes show where they lie.
BY_NUMBER = CHATML.replace(
    "for m in messages %}", "for n in range(messages | length) %}{% set m = messages[n] %}"
)

LLAMA = r"""{{ bos_token }}
{%- for m in messages %}
{{- '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' }}{{ m.content | trim }}<|eot_id|>
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }}"""

# The system prompt moves to the last question, so no chat is a prefix of a longer one.
MISTRAL = r"""{{ bos_token }}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{%- for m in turns %}
{%- if m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}
{%- elif loop.revindex <= 2 and messages[0].role == 'system' %}
{{- '[INST] ' + messages[0].content + '\n\n' + m.content + '[/INST]' }}
{%- else %}{{ '[INST] ' + m.content + '[/INST]' }}{% endif %}
{%- endfor %}"""

GEMMA = r"""{{ bos_token }}
{%- for m in messages if m.role != 'system' %}
{%- if (m.role == 'user') != (loop.index is odd) %}
{{- raise_exception('Roles must alternate') }}{% endif %}
{{- '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}
{{- messages[0].content + '\n\n' if loop.first and messages[0].role == 'system' }}
{%- if m.content is string %}{{ m.content | trim }}
{%- else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}
{{- '<end_of_turn>\n' }}
{%- endfor %}{{ '<start_of_turn>model\n' if add_generation_prompt }}"""

# It keeps reasoning only after the last question, and writes tools' answers as a user's turn.
QWEN = r"""
{%- if tools %}{{ '<|im_start|>system\n' }}
{%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}{{ '<|im_end|>\n' }}{% endif %}
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
{%- set text = m.content if m.content is string else '' %}
{%- if m.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}
{%- if loop.index > last.question and m.reasoning_content %}
{{- '<think>' + m.reasoning_content + '</think>' }}{% endif %}
{{- text }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{%- elif m.role == 'tool' %}{{ '<|im_start|>user\n<tool_response>' + text + '</tool_response>' }}
{%- else %}{{ '<|im_start|>' + m.role + '\n' + text }}{% endif %}
{{- '<|im_end|>\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"""

# Given a text in place of parts, it writes nothing.
LLAVA = r"""
{%- for m in messages %}{{ m.role | upper + ': ' }}
{%- for part in m.content | selectattr('type', 'eq', 'text') %}{{ part.text }}{% endfor %}
{{- eos_token if m.role == 'assistant' else ' ' }}
{%- endfor %}{{ 'ASSISTANT: ' if add_generation_prompt }}"""

PLAIN = r"{% for m in messages %}{{ m.role | upper }}: {{ m.content }} END{{ '\n' }}{% endfor %}"


@functools.cache
def small_tokenizer(kind):
    """Byte-level BPE, or BPE as SentencePiece has it, with or without a space before the text."""
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=kind != "byte-level"))
    if kind == "byte-level":
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        scheme = "first" if kind == "prefixed" else "never"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
        alphabet = [*map(chr, range(32, 127)), *"\n\u00e9\u0301\u4e2d\U0001f600"]
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    words = (ROOT / "examples/sample.jsonl").read_text("utf-8").split(" ")
    backend.train_from_iterator([*(f" {word}" for word in words), *["\n\n"] * 99], trainer)
    return backend
