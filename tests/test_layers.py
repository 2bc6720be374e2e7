"""The packages form a house, in which imports point downward only."""

import ast
import functools
import graphlib

import pytest

from tests.support import ROOT

LAYERS = [
    *("storage", "format", "plan", "read", "write", "converters", "batch"),
    *("report", "torch", "models", "integrations", "cli"),
]
TRAINERS = ["accelerate", "lightning", "pytorch_lightning", "torchdata", "trl"]
STACK_READERS = {
    *("_getframe", "_current_frames", "currentframe", "getouterframes", "extract_stack"),
    *("walk_stack", "f_back", "inspect.stack"),
}


@functools.cache
def uses(layer):
    """What a layer's files import, also inside functions, and the attributes that they read.

    Each name comes with its file's path inside the layer.
    """
    folder, imports, attributes = (ROOT / "shardfmt" / layer).resolve(), [], []
    for file in folder.rglob("*.py"):
        path = file.relative_to(folder).as_posix()
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{layer}/{path} has a relative import"
                imports += [(path, f"{node.module}.{each.name}") for each in node.names]
            elif isinstance(node, ast.Import):
                imports += [(path, each.name) for each in node.names]
            elif isinstance(node, ast.Attribute):
                attributes.append((path, f"{getattr(node.value, 'id', '')}.{node.attr}"))
    assert imports
    return imports, attributes


def imports_of(layer, packages):
    prefixes = tuple(f"{name}." for name in packages)
    return [each for each in uses(layer)[0] if f"{each[1]}.".startswith(prefixes)]


def below(layer):
    return LAYERS[: LAYERS.index(layer)]


def test_every_package_has_its_place():
    folders = {path.parent.name for path in (ROOT / "shardfmt").glob("*/__init__.py")}
    assert folders == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_downward(layer):
    above = [f"shardfmt.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    assert imports_of(layer, above) == []


@pytest.mark.parametrize("layer", [*below("torch"), "cli"])
def test_only_streaming_takes_torch(layer):
    assert imports_of(layer, ["torch", "shardfmt.torch"]) == []


@pytest.mark.parametrize("layer", below("integrations"))
def test_the_core_imports_no_trainer(layer):
    assert imports_of(layer, TRAINERS) == []


def test_only_autodetect_reads_the_call_stack():
    readers = set()
    for layer in LAYERS:
        imports, attributes = uses(layer)
        for path, name in imports + attributes:
            if STACK_READERS & {name, name.rpartition(".")[2]}:
                readers.add(f"{layer}/{path}".rpartition("/")[0])
    assert readers == {"integrations/autodetect"}


def test_the_modules_of_the_torch_package_form_no_cycle():
    needs = {}
    for path, name in imports_of("torch", ["shardfmt.torch"]):
        needs.setdefault(path.removesuffix(".py"), set()).add(name.split(".")[2])
    assert "dataset" in graphlib.TopologicalSorter(needs).static_order()
