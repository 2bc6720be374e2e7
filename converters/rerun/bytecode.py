"""What a function's bytecode shows of the values that it uses, and of those that it keeps."""

import dis
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, takewhile
from types import CodeType, FunctionType
from typing import Any

_WRITING = {"add", "append", "extend", "insert", "update", "write"}
_READING_TOO = {"pop", "setdefault"}
_LOCALS = ("LOAD_FAST", "LOAD_FAST_BORROW")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_KEYS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_DEREF", *_LOCALS)
_STORES = ("STORE_SUBSCR", "COPY", "DUP_TOP_TWO")  # The last two start a `+=`.


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def scope_of(function: FunctionType) -> dict[str, Any]:
    """The global and enclosing variables that a function can see."""
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            scope[name] = cell.cell_contents
    return scope


def defaults_of(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    last = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(last) | (function.__kwdefaults__ or {})


def uses_of(
    steps: list[dis.Instruction], scope: Mapping[str, Any]
) -> Iterator[tuple[Any, list[str]]]:
    """Each use of an outer variable: its value, and the attributes taken, as in `value.a.b`."""
    for at, step in enumerate(steps):
        if step.opname in _LOADS and step.argval in scope:
            taken = takewhile(lambda each: each.opname in _ATTRIBUTES, islice(steps, at + 1, None))
            yield scope[step.argval], [each.argval for each in taken]


def changed_names(
    steps: list[dis.Instruction], scope: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[set[str], set[str]]:
    """The variables and attributes of `self` that the code changes, and those that it reads too."""
    changed, read = set[str](), set[str]()
    for at, step in enumerate(steps):
        name, before = step.argval, steps[at - 1]
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            changed.add(name)
            continue
        if step.opname == "LOAD_ATTR" and "self" in (before.argval, _copied(steps, at)):
            name, is_container = f"self.{name}", True
            changed |= {name} if _copied(steps, at) else set()
        elif step.opname in _LOADS or step.opname in _LOCALS:
            value = (scope if step.opname in _LOADS else defaults).get(name)
            is_container = isinstance(value, list | dict | set)
        else:
            continue
        first, second = [*steps[at + 1 : at + 3], step, step][:2]
        method = first.argval if first.opname in _ATTRIBUTES else None
        is_written = method in _WRITING or (first.opname in _KEYS and second.opname in _STORES)
        if is_container and (is_written or method in _READING_TOO):
            changed.add(name)
        if not is_written:
            read.add(name)
    return changed, changed & read


def _copied(steps: list[dis.Instruction], at: int) -> Any:
    """The name of the object in `name.attribute += 1`."""
    return steps[at - 2].argval if steps[at - 1].opname in ("COPY", "DUP_TOP") else None
