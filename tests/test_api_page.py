"""docs/api.md shows every public signature and command as the code has it."""

import functools
import inspect
import re

import pytest
import typer

import shardfmt
from shardfmt.cli import app
from tests.support import ROOT

PAGE = (ROOT / "docs/api.md").read_text("utf-8")


def signature(name, function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}".replace("'", '"')


def entries(name):
    """A public name's signature, and those of the members that we gave it."""
    value = getattr(shardfmt, name)
    if not inspect.isclass(value):
        yield signature(name, value)
        return
    is_made_by_users = inspect.isfunction(value.__init__) and name != "Dataset"
    yield signature(name, value.__init__) if is_made_by_users else name
    ours = [each for each in value.__mro__ if each.__module__.startswith("shardfmt")]
    for key, member in {k: v for each in reversed(ours) for k, v in vars(each).items()}.items():
        if inspect.isfunction(member) and not key.startswith("_"):
            yield signature(f".{key}", member)
        elif isinstance(member, property | functools.cached_property) and not key.startswith("_"):
            yield f".{key}"


def words(command):
    for parameter in command.params:
        if parameter.param_type_name == "option" and not parameter.hidden:
            yield max(parameter.opts, key=len)
            yield from parameter.secondary_opts


def section(heading):
    found = re.search(rf"^### [^\n]*`{heading}`.*?(?=^##|\Z)", PAGE, re.MULTILINE | re.DOTALL)
    assert found, f"docs/api.md has no heading for `{heading}`"
    return " ".join(found[0].split())


@pytest.mark.parametrize("name", shardfmt.__all__)
def test_a_public_name_is_shown_with_its_signatures(name):
    shown = section(name)
    assert [entry for entry in entries(name) if entry not in shown] == []


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_a_command_is_shown_with_its_options(name):
    row = re.search(rf"^\| \[`shardfmt {name}\b.*", PAGE, re.MULTILINE)
    assert row, f"docs/api.md has no row for `shardfmt {name}`"
    commands = typer.main.get_command(app).commands
    shown = set(re.findall(r"[\w-]+", row[0]))
    if "those of `plan`" in row[0]:
        shown.update(words(commands["plan"]))
    assert set(words(commands[name])) <= shown
