import ast

from tests.support import ROOT

LAYERS = ["storage", "format", "plan", "read", "write", "converters", "batch", "cli"]


def imports(layer):
    for path in (ROOT / "shardfmt" / layer).resolve().rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((path.name, f"{node.module}.{each.name}") for each in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path.name, each.name) for each in node.names)


def test_imports_point_downward_and_only_streaming_takes_torch():
    for number, layer in enumerate(LAYERS):
        above = [f"shardfmt.{name}." for name in LAYERS[number + 1 :]]
        barred = (*above, "torch.")
        found = list(imports(layer))
        assert found
        assert [each for each in found if f"{each[1]}.".startswith(barred)] == []
