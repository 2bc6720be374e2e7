"""The manual's `sh` and `python` blocks run as they stand, and the tutorial's output is real."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardfmt
from tests.models.launch import download, forked_torchrun
from tests.support import ROOT, cli, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUIET = """import logging, warnings
logging.disable(logging.WARNING)
warnings.filterwarnings("ignore", module="lightning|torchdata")
"""


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL
    )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python")], ids=lambda page: page.name
)
def test_a_pages_examples_run(tmp_path, page):
    for model in re.findall(r'from_pretrained\("([^"]+)"', "".join(blocks(page, "python"))):
        download(model, "config.json")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    commands = "".join(blocks(page, "sh"))
    if "--out data" not in commands:
        shardfmt.convert(ROOT / "examples/sample.jsonl", tmp_path / "data", tokenizer="bytes")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = os.environ | {"PATH": path, "SHARDFMT_CACHE_DIR": str(tmp_path / "default-cache")}
    subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=settings, check=True)
    program = "".join(blocks(page, "python"))
    if ".train()" in program:  # The trainers log and warn of matters that are not ours.
        program = QUIET + program
    assert python("-c", program, cwd=tmp_path, env=settings).stderr == ""


def test_the_tutorial_prints_what_it_shows(tmp_path):
    page = ROOT / "docs/tutorial.md"
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "train.py").write_text(*blocks(page, "py"))
    for block in blocks(page, "console"):
        command, shown = block.removeprefix("$ ").split("\n", 1)
        match shlex.split(command):
            case ["shardfmt", *arguments]:
                ended = cli(*arguments, cwd=tmp_path)
                printed = ended.stderr + ended.stdout
            case ["torchrun", "--nproc-per-node=2", script]:
                printed = forked_torchrun(2, script, cwd=tmp_path).stdout
            case _:
                pytest.fail(f"This test cannot run `{command}`.")
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed

    lists = re.findall(r"\[([\d, ]*)\]", "".join(blocks(page, "console")))
    assert sorted(map(int, re.findall(r"\d+", " ".join(lists)))) == list(range(33))


def test_the_recipes_quote_their_programs_and_name_files_that_exist():
    page = ROOT / "docs/recipes.md"
    sections = page.read_text("utf-8").split("\n## ")
    quoted = 0
    for section in sections:
        files = [ROOT / path for path in re.findall(r"examples/[\w.]+", section)]
        programs = "".join(file.read_text("utf-8") for file in files)
        for block in filter(section.__contains__, blocks(page, "py")):
            assert [line for line in block.splitlines() if line.strip() not in programs] == []
            quoted += 1
    assert quoted == 6


def test_every_public_name_is_in_the_manual_and_can_be_imported():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [
        name for name in shardfmt.__all__ if name not in manual or not getattr(shardfmt, name)
    ] == []


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
