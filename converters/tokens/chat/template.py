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
from jinja2 import ext, meta, nodes, runtime, sandbox, utils
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from shardfmt.converters.tokens.chat.turns import Chat, Turn
from shardfmt.errors import RecordError, UsageError

_NOTES = "__notes__"
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Span(NamedTuple):
    """A stretch of a template's text, and the turn that the template was at as it wrote it."""

    start: int
    stop: int
    turn: Turn


class Rendered(NamedTuple):
    """A template's text for one chat, with notes on which turn wrote which part."""

    text: str
    turns: list[Span]
    """What each pass of a loop over the turns wrote."""
    tagged: list[Span]
    """What stands between generation tags."""
    asides: list[Span]
    """What was written for one turn during another's pass, as Gemma 4 writes tools' results."""


@dataclass(frozen=True)
class Template:
    """A Jinja chat template with its variables, which renders in a sandbox."""

    source: str
    variables_json: str
    """The special tokens, such as `eos_token`, and the user's own variables."""
    now: datetime.datetime

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        return {"strftime_now": self.now.strftime, **json.loads(self.variables_json)}

    def render(self, chat: Chat, *, prompt: bool = False) -> Rendered:
        """Write a chat, and with `prompt` also the generation prompt. Raises `RecordError`."""
        notes, compiled = _Notes(), _compile(self.source)
        given = {"messages": chat.turns, "tools": chat.tools, "documents": chat.documents}
        try:
            for piece in compiled.generate(
                self.variables | {_NOTES: notes}, **given, add_generation_prompt=prompt
            ):
                notes.pieces.append(piece)
        except Exception as error:  # A template is a program, and can raise anything.
            raise RecordError(
                f"is refused by the chat template: {str(error).rstrip('.')}. "
                "Fix the record, or pass another --chat-template (chat_template=)."
            ) from None
        return notes.rendered()


def variables_of(source: str, name: str) -> set[str]:
    """The names that a template reads. It also checks that this is a template."""
    try:
        _compile(source)
        return meta.find_undeclared_variables(_environment().parse(source))
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(
            f"{name}, line {error.lineno}: {error.message} Fix the template."
        ) from None


_Noted = tuple[int, int, Turn]
"""A span as a plain tuple, which is quicker to make. Most loops write nothing."""


@dataclass
class _Notes:
    """Where a template is as it runs. Places are counted in pieces of output until the end."""

    pieces: list[str] = field(default_factory=list)
    turns: list[_Noted] = field(default_factory=list)
    tagged: list[_Noted] = field(default_factory=list)
    asides: list[_Noted] = field(default_factory=list)
    passes: list[tuple[int, int, Turn]] = field(default_factory=list)
    """The loop, start and turn of the current pass over a turn, and then of an aside in it."""
    tag_starts: list[int] = field(default_factory=list)

    def enter(self, loop: int, item: Any) -> None:
        """A loop starts a pass with this item."""
        if self.passes:
            self.leave(loop)
        if len(self.passes) < 2 and type(item) is dict and "role" in item:
            self.passes.append((loop, len(self.pieces), item))

    def pick(self, loop: int, item: Any) -> None:
        """A pass of a loop takes this item from a list."""
        if len(self.passes) == 1 and self.passes[0][0] != loop:
            self.enter(loop, item)

    def leave(self, loop: int) -> None:
        if self.passes and self.passes[-1][0] == loop:
            _, start, turn = self.passes.pop()
            (self.asides if self.passes else self.turns).append((start, len(self.pieces), turn))

    def open_tag(self) -> None:
        self.tag_starts.append(len(self.pieces))

    def close_tag(self) -> None:
        start, turn = self.tag_starts.pop(), self.passes[0][2] if self.passes else {}
        if not self.tag_starts:
            self.tagged.append((start, len(self.pieces), turn))

    def rendered(self) -> Rendered:
        at = [0, *accumulate(map(len, self.pieces))]
        turns, tagged, asides = (
            [Span(at[a], at[b], turn) for a, b, turn in noted if at[a] < at[b]]
            for noted in (self.turns, self.tagged, self.asides)
        )
        return Rendered("".join(self.pieces), turns, tagged, asides)


def _note(method: str, *arguments: nodes.Expr) -> nodes.Node:
    # A filter, as the sandbox's checks make a call several times slower.
    notes = nodes.Name(_NOTES, "load")
    return nodes.ExprStmt(nodes.Filter(notes, _NOTES + method, list(arguments), [], None, None))


class _NoteLoops(NodeTransformer):
    """Adds the notes about loops to a syntax tree."""

    def __init__(self) -> None:
        self._loops: list[nodes.Const] = []

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self._loops.append(nodes.Const(id(node)))
        self.generic_visit(node)
        loop, item = self._loops.pop(), node.target
        given = nodes.Name(item.name, "load") if isinstance(item, nodes.Name) else nodes.Const(None)
        node.body.insert(0, _note("enter", loop, given))
        return [node, _note("leave", loop)]

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        is_pick = isinstance(node.node, nodes.Getitem) and len(self._loops) > 1
        if not (is_pick and isinstance(node.target, nodes.Name)):
            return [node]
        return [node, _note("pick", self._loops[-1], nodes.Name(node.target.name, "load"))]


class _GenerationTags(ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_note("open_tag"), *body, _note("close_tag")]).set_lineno(line)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, but quick to give a dict's item, as in `message.role`."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Loops and namespaces are neither Python's internals nor containers.
        if type(obj) in (runtime.LoopContext, utils.Namespace):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    tree = _NoteLoops().visit(_environment().parse(source))
    compiled = _environment().from_string(tree.set_lineno(1).set_environment(_environment()))
    compiled.globals = dict(compiled.globals)  # Each rendering copies them, and a ChainMap is slow.
    return compiled


@functools.cache
def _environment() -> jinja2.Environment:
    if tuple(_numbers(jinja2.__version__)) < (3, 1, 6):
        raise UsageError(
            f"Templates can escape the sandbox of jinja2 {jinja2.__version__}.\n"
            "Run `pip install --upgrade jinja2`."
        )
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTags, ext.loopcontrols]
    )
    for method in ("enter", "pick", "leave", "open_tag", "close_tag"):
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
