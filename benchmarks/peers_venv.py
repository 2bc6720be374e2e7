"""The venv in which the peers run."""

import re
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import BenchmarkError, note

_REQUIREMENTS = Path(__file__).with_name("peers.txt")


def ensure(folder: Path) -> Path:
    """The Python of a venv in `folder`, into which `peers.txt` is installed unless it has been."""
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    wanted = _REQUIREMENTS.read_text()
    if not installed.exists() or installed.read_text() != wanted:
        note(f"Installing the peers in {folder}, which takes minutes and about 6 GB")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = ["-m", "pip", "install", "--disable-pip-version-check", "-r", str(_REQUIREMENTS)]
        subprocess.run([python, *install], check=True, stdout=sys.stderr)
        installed.write_text(wanted)
    return python


def check(python: Path) -> None:
    program = "import importlib.metadata as m, sys; list(map(m.version, sys.argv[1:]))"
    names = re.findall(r"^[\w-]+", _REQUIREMENTS.read_text(), re.MULTILINE)
    if subprocess.run([python, "-c", program, *names], capture_output=True).returncode:
        raise BenchmarkError(f"{python} lacks some peers. Install {_REQUIREMENTS} with its pip.")
