"""A digest of a user's code and the values that it uses, which is the same in every process.

A pickle would not do: it holds paths and line numbers, orders sets by chance, and names an imported
function without looking inside. Installed libraries count by name alone.
"""

import argparse
import copyreg
import itertools
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from shardfmt.converters.rerun.code_state import changed_names, instructions
from shardfmt.converters.rerun.user_modules import imported, is_users_module, modules_of, sources
from shardfmt.converters.user_code import is_users_file
from shardfmt.write.snapshot import as_numpy, is_array

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_DEEPEST = 60

# A container that a function fills counts as this process first saw it. Otherwise a rank that has
# done some work would differ from the others. Holding it keeps its id from being used again.
_FIRST_SEEN: dict[int, tuple[Any, str]] = {}
_FIRST_LOOK = threading.RLock()


def code_digest(*values: Any) -> str:
    walk = _Walk()
    walk.add(values)
    return walk.hash.hexdigest()


def state_of(*values: Any) -> list[str]:
    """The names in which the user's functions among these keep something between calls."""
    walk = _Walk()
    walk.add(values)
    return sorted(walk.state)


class _Walk:
    def __init__(self, depth: int = 0) -> None:
        self.hash = xxhash.xxh3_128()
        self.state: set[str] = set()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._depth = depth

    def add(self, value: Any) -> None:
        if type(value) in _ATOMS:
            data = value if type(value) is bytes else ascii(value).encode()
            self.hash.update(b"%s %d %s" % (type(value).__name__.encode(), len(data), data))
        elif id(value) in self._seen:
            self.add(self._seen[id(value)][0])
        elif self._depth < _DEEPEST:
            if not isinstance(value, tuple | frozenset):  # Whether equal ones are one is chance.
                self._seen[id(value)] = len(self._seen), value
            self._depth += 1
            self.hash.update(b"(")
            is_set = isinstance(value, set | frozenset)
            for part in self._in_order(value) if is_set else _parts(value, self.state):
                self.add(part)
            self.hash.update(b")")
            self._depth -= 1

    def _in_order(self, items: Iterable[Any]) -> list[bytes]:
        digests = []
        for item in items:  # Each is walked alone and not far, as it may lead back to the set.
            (walk := _Walk(max(self._depth, _DEEPEST - 4))).add(item)
            digests.append(walk.hash.digest())
        return sorted(digests)


def _parts(value: Any, state: set[str]) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return itertools.chain.from_iterable(value.items())
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, FunctionType):
        return _function_parts(value, state)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, type):
        return _class_parts(value)
    if is_users_module(value):
        return sources(modules_of(value, with_children=True))
    if isinstance(value, ModuleType) or value is os.environ:
        return [getattr(value, "__name__", None)]
    with suppress(Exception):  # Any object's own code may run.
        return _object_parts(value)
    return [type(value)]


def _object_parts(value: Any) -> Any:
    if isinstance(value, property):
        return [value.fget]
    if hasattr(value, "__wrapped__"):  # As static methods and cached functions have.
        return [value.__wrapped__]
    if hasattr(value, "_original_module"):  # Hugging Face's stand-in for a builder's `os`.
        return [value._original_module]
    if is_array(value) and not (array := as_numpy(value)).dtype.hasobject:
        return str(array.dtype), array.shape, xxhash.xxh3_128_digest(array.tobytes())
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _class_parts(kind: type) -> Iterator[Any]:
    yield kind.__name__
    for base in kind.__mro__:
        if base.__module__ == "__main__" or is_users_module(sys.modules.get(base.__module__)):
            for name, member in sorted(vars(base).items()):
                if name != "_abc_impl" and (name[:2] != "__" or isinstance(member, FunctionType)):
                    yield name, member


def _function_parts(function: FunctionType, state: set[str]) -> Iterator[Any]:
    code, attributes = function.__code__, vars(function)
    if not is_users_file(code.co_filename):
        yield from (function.__qualname__, attributes.get("__wrapped__"))
        yield dict(attributes["registry"]) if "dispatch" in attributes else None  # singledispatch
        return
    yield from (code, function.__defaults__, function.__kwdefaults__)
    steps = list(instructions(code))
    stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    yield {name: value for name, value in attributes.items() if name not in stored}
    package = function.__globals__.get("__package__")
    yield sources(
        module
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False)
        if step.opname == "IMPORT_NAME"
        for module in imported(step.argval, level.argval, members.argval or (), package)
    )
    scope, defaults = _scope(function), _defaults(function)
    changed, kept = changed_names(steps, scope, defaults)
    names = list(dict.fromkeys(step.argval for step in steps if isinstance(step.argval, str)))
    outer = [*code.co_freevars, *(step.argval for step in steps if step.opname == "LOAD_GLOBAL")]
    if code.co_name not in ("__init__", "__post_init__"):
        state.update(n for n in kept if n in outer or n in defaults or n.startswith("self."))
    for name in filter(scope.__contains__, dict.fromkeys(outer)):
        if name not in changed:
            yield _used(scope[name], names)
        elif name in kept and not any(s.argval == name and "STORE" in s.opname for s in steps):
            yield _as_first_seen(scope[name])


def _scope(function: FunctionType) -> dict[str, Any]:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            scope[name] = cell.cell_contents
    return scope


def _defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    last = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(last) | (function.__kwdefaults__ or {})


def _used(value: Any, names: list[str]) -> Any:
    """Of parsed arguments and modules, some values differ between ranks. Only those named count."""
    if not (isinstance(value, argparse.Namespace) or is_users_module(value)):
        return value
    named = filter(vars(value).__contains__, names)
    parts = [(key, _used(vars(value)[key], [n for n in names if n != key])) for key in named]
    if isinstance(value, argparse.Namespace):
        return parts
    return parts, sources(modules_of(value, with_children=not parts or "getattr" in names))


def _as_first_seen(container: Any) -> str:
    with _FIRST_LOOK:
        if id(container) not in _FIRST_SEEN:
            _FIRST_SEEN[id(container)] = container, ""  # It may lead back to the function.
            _FIRST_SEEN[id(container)] = container, code_digest(container)
        return _FIRST_SEEN[id(container)][1]
