"""Rendering a chat template as `transformers` does, and noting which turn wrote which text.

The template's syntax tree gets a note at each pass through a loop and at each generation tag. The
notes write nothing, so the text is the template's own, and no text in a turn can mislead them.
"""

import datetime
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, sandbox
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from shardfmt.converters.tokens.chat.turns import Chat, Turn, content_as_parts
from shardfmt.errors import RecordError, UsageError

_NOTES = "__notes__"


class Span(NamedTuple):
    start: int
    stop: int
    turn: Turn


class Rendered(NamedTuple):
    text: str
    turns: list[Span]
    """What each pass of a loop over the turns wrote."""
    tagged: list[Span]
    """What stands between generation tags."""


@dataclass(frozen=True)
class Template:
    source: str
    tokens: tuple[tuple[str, Any], ...]
    """The special tokens that it may use, such as `eos_token`."""
    now: datetime.datetime
    needs_parts: bool = False
    """It reads content only as a list of parts, as LLaVA's does."""

    def render(self, chat: Chat, *, prompt: bool = False) -> Rendered:
        notes, compiled = _Notes(), _compile(self.source)
        turns = list(map(content_as_parts, chat.turns)) if self.needs_parts else chat.turns
        given = {"messages": turns, "tools": chat.tools, "documents": None, _NOTES: notes}
        try:
            for piece in compiled.generate(
                self.tokens, **given, add_generation_prompt=prompt, strftime_now=self.now.strftime
            ):
                notes.pieces.append(piece)
        except Exception as error:  # A template is a program, and can raise anything.
            raise RecordError(
                f"is refused by the chat template: {str(error).rstrip('.')}. "
                "Fix the record, or pass another --chat-template (chat_template=)."
            ) from None
        return notes.rendered(dict(zip(map(id, turns), chat.turns, strict=True)))


def variables_of(source: str, name: str) -> set[str]:
    """The names that a template reads. It also checks that this is a template."""
    try:
        _compile(source)
        return meta.find_undeclared_variables(_environment().parse(source))
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(
            f"{name}, line {error.lineno}: {error.message} Fix the template."
        ) from None


@dataclass
class _Notes:
    """Places are counted in pieces of output until the end."""

    pieces: list[str] = field(default_factory=list)
    turns: list[Span] = field(default_factory=list)
    tagged: list[Span] = field(default_factory=list)
    loop: int | None = None
    turn: Turn = field(default_factory=dict)
    turn_start: int = 0
    tag_start: int = 0

    def enter(self, loop: int, item: Any) -> None:
        self.leave(loop)
        if self.loop is None and type(item) is dict and "role" in item:
            self.loop, self.turn, self.turn_start = loop, item, len(self.pieces)

    def leave(self, loop: int) -> None:
        if loop == self.loop:
            self.turns.append(Span(self.turn_start, len(self.pieces), self.turn))
            self.loop, self.turn = None, {}

    def open_tag(self) -> None:
        self.tag_start = len(self.pieces)

    def close_tag(self) -> None:
        self.tagged.append(Span(self.tag_start, len(self.pieces), self.turn))

    def rendered(self, originals: dict[int, Turn]) -> Rendered:
        """`originals` are the chat's own turns, by the ids of those that the template was given."""
        at = [0, *accumulate(map(len, self.pieces))]
        turns, tagged = (
            [
                Span(at[start], at[stop], originals.get(id(turn), turn))
                for start, stop, turn in spans
                if at[start] < at[stop]
            ]
            for spans in (self.turns, self.tagged)
        )
        return Rendered("".join(self.pieces), turns, tagged)


def _note(method: str, *arguments: nodes.Expr) -> nodes.Node:
    # A filter, as the sandbox's checks make a call several times slower.
    notes = nodes.Name(_NOTES, "load")
    return nodes.ExprStmt(nodes.Filter(notes, _NOTES + method, list(arguments), [], None, None))


class _NoteLoops(NodeTransformer):
    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        if not isinstance(node.target, nodes.Name):
            return [node]
        loop = nodes.Const(id(node))
        node.body.insert(0, _note("enter", loop, nodes.Name(node.target.name, "load")))
        return [node, _note("leave", loop)]


class _GenerationTags(ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_note("open_tag"), *body, _note("close_tag")]).set_lineno(line)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    tree = _NoteLoops().visit(_environment().parse(source))
    return _environment().from_string(tree.set_lineno(1).set_environment(_environment()))


@functools.cache
def _environment() -> jinja2.Environment:
    if tuple(_numbers(jinja2.__version__)) < (3, 1, 6):
        raise UsageError(
            f"Templates can escape the sandbox of jinja2 {jinja2.__version__}.\n"
            "Run `pip install --upgrade jinja2`."
        )
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTags, ext.loopcontrols]
    )
    for method in ("enter", "leave", "open_tag", "close_tag"):
        environment.filters[_NOTES + method] = getattr(_Notes, method)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    return environment


def _numbers(version: str) -> Iterator[int]:
    return (int(part) for part in version.split(".") if part.isdigit())


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
