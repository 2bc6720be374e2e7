"""Telling a user's code from a library's, and finding its source without importing any of it."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from shardfmt.converters.user_code import is_users_file

Module = tuple[str, str | None]
"""Its file, and the package in which its relative imports start."""


def is_users_module(value: Any) -> bool:
    names = vars(value) if isinstance(value, ModuleType) else {}
    place = names.get("__file__") or next(iter(names.get("__path__") or ()), None)
    return bool(place and is_users_file(place))


def is_in_users_module(kind: type) -> bool:
    return kind.__module__ == "__main__" or is_users_module(sys.modules.get(kind.__module__))


def is_users_class(kind: type) -> bool:
    """Whether the user wrote this class, even if `exec` or `runpy` left it without a module."""
    if is_in_users_module(kind):
        return True
    files = [
        each.__code__.co_filename for each in vars(kind).values() if type(each) is FunctionType
    ]
    return not is_library_name(kind) and any(map(is_users_file, files))


def is_library_name(value: Any) -> bool:
    """Whether a library has this very function or class under its name, so the name says it all."""
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    if found is None or found.__name__ == "__main__" or is_users_module(found):
        return False
    for name in str(getattr(value, "__qualname__", "")).split("."):
        found = getattr(found, name, None)
    return found is value


def package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def modules_of(module: ModuleType, with_children: bool) -> Iterator[Module]:
    names = vars(module)
    if names.get("__file__"):
        yield names["__file__"], names.get("__package__")
    for folder in names.get("__path__", ()) if with_children else ():
        for file in Path(folder).rglob("*.py"):
            yield str(file), ".".join([module.__name__, *file.relative_to(folder).parts[:-1]])


def imported(name: str, level: int, members: Iterable[str], package: str | None) -> list[Module]:
    """The user's modules that an import statement runs."""
    found: list[Module] = []
    with suppress(ImportError, ValueError):
        whole = importlib.util.resolve_name("." * level + name, package)
        for each in (whole, *(f"{whole}.{member}" for member in members)):
            found += [(s.origin, s.parent) for s in _specs(each) if s.has_location and s.origin]
    return [module for module in found if is_users_file(module[0])]


def sources(modules: Iterable[Module]) -> list[str]:
    """The source of these modules and of those they import, without comments, layout or paths."""
    left, found = list(modules), dict[str, str]()
    while left:
        file, package = left.pop()
        if file not in found and file.endswith(".py"):
            with suppress(OSError, SyntaxError, ValueError):
                found[file] = ast.dump(tree := ast.parse(Path(file).read_bytes()))
                left += _imports(tree, package)
    return sorted(found.values())


def _imports(tree: ast.AST, package: str | None) -> Iterator[Module]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from imported(alias.name, 0, (), package)
        elif isinstance(node, ast.ImportFrom):
            yield from imported(
                node.module or "", node.level, [a.name for a in node.names], package
            )


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Of each package on the way, and then of the module."""
    first, *rest = name.split(".")
    spec = None if first == "__main__" else importlib.util.find_spec(first)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    while spec:
        yield spec
        if not rest:
            return
        # By its last name alone, as the spec of a folder would look for its imported parent.
        part = rest.pop(0)
        whole, spec = f"{spec.name}.{part}", PathFinder.find_spec(part, folders)
        if spec:
            folders = [str(Path(folder, part)) for folder in folders]
            spec.name = whole
