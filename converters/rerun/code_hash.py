"""Digests of a user's code and the values that it uses, which are the same in every process.

A pickle would not do: it holds paths and line numbers, orders sets by chance, and names an imported
function without looking inside. Installed libraries count by name alone.

There are two digests. The first is in the manifests of every release, so what goes into it must
never change. Whatever else can decide a function's result is set aside on the way, and goes into
the second.

What counts of each thing that the code uses:

- A module of the user's: its whole source, with the modules that it imports. If the module itself
  is handed on, also its current settings.
- Parsed arguments: those that the function names, as in `args.length`. If `args` is handed on, all
  of them, except `rank`, `device`, `overwrite` and the like where no code names them.
- A partial, a decorator, or a function that a library made: the function and the arguments.
- An environment variable that the code names: its value, unless its name shows it to be a
  launcher's, a temporary folder or a credential.
- `sys.argv`: the arguments.
- A number or a container that the code both changes and reads: its value as first seen.
- An object that cannot be pickled, such as a connection: its type. A rerun warns of that.
"""

import argparse
import copyreg
import functools
import io
import itertools
import os
import re
import sys
import threading
from collections.abc import (
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    MutableMapping,
    Sequence,
    ValuesView,
)
from contextlib import suppress
from dataclasses import dataclass
from dis import Instruction
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from shardfmt.converters.rerun.bytecode import (
    changed_names,
    defaults_of,
    instructions,
    scope_of,
    uses_of,
)
from shardfmt.converters.rerun.user_modules import (
    imported,
    is_in_users_module,
    is_library_name,
    is_users_class,
    is_users_module,
    modules_of,
    package_of,
    sources,
)
from shardfmt.converters.user_code import is_users_file
from shardfmt.read.dataset import Dataset
from shardfmt.write.snapshot import as_numpy, is_array

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_PLAIN_WRAPPERS = (staticmethod, classmethod, type(functools.cache(id)))
_DEEPEST = 60
_MOST_ROUNDS = 20  # An object may make up new parts without end.

# These differ between the ranks or the runs of one job, and seldom decide what becomes of a record.
_PROCESS_ARGUMENT = re.compile(r"(local_|global_|node_)?(rank|process_index)|device|gpu|overwrite")
_PROCESS_VARIABLE = re.compile(
    r"^(\w+_)?RANK$|^(SLURM_(?!ARRAY)|OMPI_|PMI_|CUDA_)|TMPDIR$"
    r"|SECRET|PASSWORD|(API|ACCESS)_KEY|(HF|API|ACCESS|AUTH|SESSION)_TOKEN$"
)
_STATELESS_MODULES = ("_thread", "threading", "weakref", "_abc", "multiprocessing")

# A value that a function changes counts as this process first saw it. Otherwise a rank that has
# done some work would differ from the others. Holding its owner keeps the id from being used again.
_FIRST_SEEN: dict[tuple[int, str], tuple[Any, "Code"]] = {}
_FIRST_LOOK = threading.RLock()


@dataclass(frozen=True)
class Code:
    """The digests of some functions, builders or values, and what could not go into them."""

    digest: str
    further: str
    """The second digest."""
    has_further_values: bool = False
    """Whether the second covers values of the user's, and not just more exact names."""
    opaque: frozenset[str] = frozenset()
    """The types of the objects whose content neither covers."""
    holds_dataset: bool = False
    """Whether an open `Dataset` is among the values."""

    @classmethod
    def joined(cls, parts: Sequence["Code"]) -> "Code":
        return cls(
            code_digest([part.digest for part in parts]),
            code_digest([part.further for part in parts]),
            any(part.has_further_values for part in parts),
            frozenset().union(*(part.opaque for part in parts)),
            any(part.holds_dataset for part in parts),
        )


def code_of(*values: Any) -> Code:
    walk = _Walk()
    first = walk.digest_of(values)
    rounds: list[str] = []
    while walk.set_aside and len(rounds) < _MOST_ROUNDS:
        further, walk.set_aside = walk.set_aside, []
        rounds.append(walk.digest_of(further))
    return Code(
        first,
        code_digest(rounds),
        walk.has_further_values,
        frozenset(walk.opaque),
        walk.holds_dataset,
    )


def code_digest(*values: Any) -> str:
    """The first digest alone, which is all that plain values need."""
    return _Walk().digest_of(values)


def state_of(*values: Any) -> list[str]:
    """The names in which the user's functions among these keep something between calls."""
    walk = _Walk()
    walk.digest_of(values)
    return sorted(walk.state)


@dataclass(frozen=True)
class _Variables:
    """A namespace, such as parsed arguments, that is handed on whole, so that any may be read."""

    values: Mapping[str, Any]


class _Walk:
    """Takes values apart into atoms, and hashes those. A value that it meets again is a number."""

    def __init__(self, depth: int = 0) -> None:
        self.set_aside: list[Any] = []
        """For the second digest."""
        self.has_further_values = self.holds_dataset = False
        self.opaque: set[str] = set()
        self.state: set[str] = set()
        self._names: set[str] = set()
        """Every name and text in the user's functions so far."""
        self._hash = xxhash.xxh3_128()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._depth = depth

    def digest_of(self, value: Any) -> str:
        self._hash.reset()
        self._add(value)
        return self._hash.hexdigest()

    def _add(self, value: Any) -> None:
        if type(value) in _ATOMS:
            data = value if type(value) is bytes else ascii(value).encode()
            self._hash.update(b"%s %d %s" % (type(value).__name__.encode(), len(data), data))
        elif id(value) in self._seen:
            self._add(self._seen[id(value)][0])
        elif self._depth >= _DEEPEST:
            self._also(value)
        else:
            if not isinstance(value, tuple | frozenset):  # Whether equal ones are one is chance.
                self._seen[id(value)] = len(self._seen), value
            self._depth += 1
            self._hash.update(b"(")
            for part in self._parts(value):
                self._add(part)
            self._hash.update(b")")
            self._depth -= 1

    def _also(self, *values: Any) -> None:
        """Set values of the user's aside for the second digest."""
        self.set_aside += values
        self.has_further_values |= bool(values)

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, list | tuple | dict | set | frozenset):
            return self._container_parts(value)
        if isinstance(value, CodeType):
            keywords = value.co_varnames[1 : value.co_argcount + value.co_kwonlyargcount]
            self.set_aside += [keywords, getattr(value, "co_exceptiontable", None)]
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, FunctionType):
            is_users = is_users_file(value.__code__.co_filename)
            return self._function_parts(value) if is_users else self._library_parts(value)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, type):
            return self._class_parts(value)
        if is_users_module(value):
            self._also_whole(value)
            return sources(modules_of(value, with_children=True))
        if isinstance(value, ModuleType) or value is os.environ:
            return [getattr(value, "__name__", None)]
        if isinstance(value, _Variables):
            return [
                (name, each)
                for name, each in sorted(value.values.items())
                if name in self._names or not _PROCESS_ARGUMENT.fullmatch(name)
            ]
        with suppress(Exception):  # Any object's own code may run.
            return self._object_parts(value)
        with suppress(Exception):
            self._also_unpicklable(value)
        return [type(value)]

    def _container_parts(self, value: Any) -> Iterable[Any]:
        if type(value).__module__ != "builtins" or type(value).__base__ is not object:
            # A subclass may have methods, attributes, names for its items, or a default.
            attributes = getattr(value, "__dict__", None) or None
            factory = getattr(type(value), "default_factory", None) and value.default_factory
            self.set_aside += [type(value), attributes, factory]
            self.has_further_values |= is_users_class(type(value)) or isinstance(
                factory, FunctionType
            )
        if isinstance(value, dict):
            return itertools.chain.from_iterable(value.items())
        if isinstance(value, list | tuple):
            return value
        walks = []
        for item in value:  # Each is walked alone and not far, as it may lead back to the set.
            walk = _Walk(max(self._depth, _DEEPEST - 4))
            walks.append((bytes.fromhex(walk.digest_of(item)), walk.set_aside))
            self.has_further_values |= walk.has_further_values
        walks.sort(key=lambda pair: pair[0])
        self.set_aside += [each for _, set_aside in walks for each in set_aside]
        return [digest for digest, _ in walks]

    def _object_parts(self, value: Any) -> Iterable[Any]:
        self.holds_dataset |= isinstance(value, Dataset)
        if isinstance(value, property):
            return [value.fget]
        if hasattr(value, "__wrapped__"):  # As static methods and cached functions have.
            with suppress(Exception):
                self._also_wrapper(value)
            return [value.__wrapped__]
        if hasattr(value, "_original_module"):  # Hugging Face's stand-in for a builder's `os`.
            return [value._original_module]
        if is_array(value) and not (array := as_numpy(value)).dtype.hasobject:
            return str(array.dtype), array.shape, xxhash.xxh3_128_digest(array.tobytes())
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            self.set_aside.append(package_of(value))
            return [reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _also_wrapper(self, wrapper: Any) -> None:
        """An object that wraps a function may have arguments and code of its own."""
        if isinstance(wrapper, functools.partial):
            self._also(wrapper.func, wrapper.args, wrapper.keywords)
        elif not isinstance(wrapper, _PLAIN_WRAPPERS) and not is_library_name(wrapper):
            own = {k: _settled(v) for k, v in vars(wrapper).items() if not k.startswith("__")}
            self._also(type(wrapper), own)

    def _also_unpicklable(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Mapping):
            self._also(dict(value))
        elif isinstance(value, KeysView | ValuesView | ItemsView | memoryview):
            self._also(list(value))
        elif is_users_class(kind) and hasattr(value, "__dict__"):
            self._also({name: _settled(each) for name, each in vars(value).items()})
        elif kind.__module__.partition(".")[0] not in _STATELESS_MODULES and not _is_log(value):
            self.opaque.add(kind.__name__)

    def _also_whole(self, namespace: Any) -> None:
        """Parsed arguments, or the settings in a module, which a program may have changed."""
        values = dict(vars(namespace))
        if isinstance(namespace, ModuleType):
            plain = (*_ATOMS, list, tuple, dict, set, frozenset, argparse.Namespace)
            values = {k: v for k, v in values.items() if isinstance(v, plain) and k[:1] != "_"}
        if values:
            self._also(_Variables(values))

    def _class_parts(self, kind: type) -> Iterator[Any]:
        yield kind.__name__
        self.set_aside.append(None if is_users_class(kind) else package_of(kind))
        for base in kind.__mro__:
            members = [
                (name, member)
                for name, member in sorted(vars(base).items())
                if name != "_abc_impl" and (name[:2] != "__" or isinstance(member, FunctionType))
            ]
            if is_in_users_module(base):
                yield from members
            elif is_users_class(base):
                self._also(*members)

    def _library_parts(self, function: FunctionType) -> Iterator[Any]:
        attributes = vars(function)
        yield from (function.__qualname__, wrapped := attributes.get("__wrapped__"))
        yield dict(attributes["registry"]) if "dispatch" in attributes else None  # singledispatch
        self.set_aside.append(str(function.__globals__.get("__name__")).partition(".")[0])
        if "dispatch" not in attributes and not is_library_name(function):
            # A library has made it for the user, from the user's arguments.
            scope = scope_of(function)
            cells = [scope.get(name) for name in function.__code__.co_freevars]
            self._also(*(_settled(each) for each in cells if each is not wrapped))

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        yield from (code, function.__defaults__, function.__kwdefaults__)
        steps = list(instructions(code))
        stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
        yield {name: value for name, value in vars(function).items() if name not in stored}
        package = function.__globals__.get("__package__")
        yield sources(
            module
            for level, members, step in zip(steps, steps[1:], steps[2:], strict=False)
            if step.opname == "IMPORT_NAME"
            for module in imported(step.argval, level.argval, members.argval or (), package)
        )
        scope, defaults = scope_of(function), defaults_of(function)
        changed, kept = changed_names(steps, scope, defaults)
        names = list(dict.fromkeys(step.argval for step in steps if isinstance(step.argval, str)))
        outer = [*code.co_freevars, *(s.argval for s in steps if s.opname == "LOAD_GLOBAL")]
        if code.co_name not in ("__init__", "__post_init__"):
            self.state.update(n for n in kept if n in outer or n in defaults or n[:5] == "self.")
        for name in filter(scope.__contains__, dict.fromkeys(outer)):
            if name not in changed:
                yield _used(scope[name], names)
            elif name not in kept:
                continue
            elif not any(step.argval == name and "STORE" in step.opname for step in steps):
                first = _first_seen(scope[name], "", scope[name])
                self.set_aside.append(first.further)
                yield first.digest
            elif type(scope[name]) in _ATOMS[1:]:  # A counter, and not what is loaded at need.
                self._also(_first_seen(function, name, scope[name]).digest)
        self._names.update(names)
        self._also_unnamed(steps, scope, names)

    def _also_unnamed(
        self, steps: list[Instruction], scope: dict[str, Any], names: list[str]
    ) -> None:
        """The values that a function can reach without naming them."""
        for value, attributes in uses_of(steps, scope):
            while _is_namespace(value) and attributes and attributes[0] in vars(value):
                value = vars(value)[attributes.pop(0)]
            is_unloaded = isinstance(value, ModuleType) and attributes[:1] not in ([], ["__dict__"])
            if _is_namespace(value) and not is_unloaded:
                self._also_whole(value)
        if {"globals", "eval"} & {*names}:
            words = {word for name in names for word in re.findall(r"\w+", name)}
            self._also(
                _Variables(
                    {k: v for k, v in scope.items() if k in words or isinstance(v, FunctionType)}
                )
            )
        if "argv" in names:
            self._also([each for each in sys.argv[1:] if not each.startswith("--local")])  # Ranks.
        if {"environ", "getenv"} & {*names}:
            texts = {*names, *(scope[name] for name in names if type(scope.get(name)) is str)}
            read = [t for t in texts if t in os.environ and not _PROCESS_VARIABLE.search(t)]
            self._also({name: os.environ[name] for name in sorted(read)})


def _used(value: Any, names: list[str]) -> Any:
    """Of parsed arguments and modules, some values differ between ranks. Only those named count."""
    if not _is_namespace(value):
        return value
    named = filter(vars(value).__contains__, names)
    parts = [(key, _used(vars(value)[key], [n for n in names if n != key])) for key in named]
    if isinstance(value, argparse.Namespace):
        return parts
    return parts, sources(modules_of(value, with_children=not parts or "getattr" in names))


def _first_seen(owner: Any, name: str, value: Any) -> Code:
    with _FIRST_LOOK:
        if (key := (id(owner), name)) not in _FIRST_SEEN:
            _FIRST_SEEN[key] = owner, Code("", "")  # It may lead back to the function.
            _FIRST_SEEN[key] = owner, code_of(value)
        return _FIRST_SEEN[key][1]


def _settled(value: Any) -> Any:
    """A value that code which we do not read holds. If it may be a cache, as it was first seen."""
    if not isinstance(value, MutableMapping | set):
        return value
    first = _first_seen(value, "", value)
    return first.digest, first.further


def _is_namespace(value: Any) -> bool:
    return isinstance(value, argparse.Namespace) or is_users_module(value)


def _is_log(value: Any) -> bool:
    return isinstance(value, io.IOBase) and (value.closed or value.writable())
