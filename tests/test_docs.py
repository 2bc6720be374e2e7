"""The manual's `sh` and `python` blocks run as they stand."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardfmt
from tests.models.launch import download
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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
    assert python("-c", "".join(blocks(page, "python")), cwd=tmp_path, env=settings).stderr == ""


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
