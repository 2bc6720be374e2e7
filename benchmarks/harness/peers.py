"""The venv in which the peers run."""

import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from benchmarks.harness import BenchmarkError, note

REQUIREMENTS = Path(__file__).parent.with_name("peers.txt")
# What the harness and the contenders' modules import beside the peer itself.
_SUPPORT = ["boto3", "pyarrow", "torch", "transformers", "xxhash"]


def python_with(packages: Collection[str], given: Path | None, venv: Path) -> Path:
    """A Python that has these peers: the `given` one, or else that of `venv`, made as needed."""
    if not packages:
        return Path(sys.executable)
    # Not resolved: a venv's Python is a link to one that lacks its packages.
    python, names = (given or venv / "bin" / "python").absolute(), sorted(packages)
    if given:
        program = "import importlib.metadata as m, sys; list(map(m.version, sys.argv[1:]))"
        if subprocess.run([python, "-c", program, *names], capture_output=True).returncode:
            raise BenchmarkError(
                f"{python} lacks some of {', '.join(names)}. Install {REQUIREMENTS} with its pip."
            )
        return python
    if not python.with_name("pip").exists():
        note(f"Installing the peers in {venv}, which takes minutes and about 6 GB")
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-c", REQUIREMENTS]
    if subprocess.run([python, *install, *names, *_SUPPORT], stdout=sys.stderr).returncode:
        raise BenchmarkError(f"pip failed in {venv}. Mend the cause above, or pass --peers-python.")
    return python
