"""`python -m tests.fuzz TARGET [libFuzzer's flags]` fuzzes one parser with atheris."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["shardfmt"]):
    from shardfmt.converters.formats import all_formats
    from tests.fuzz.targets import TARGETS, run

    all_formats()
    import shardfmt.read.dataset  # noqa: F401

DEFAULTS = ["-max_total_time=120", "-rss_limit_mb=1500", "-timeout=60", "-max_len=8192"]

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"Name a target: {', '.join(TARGETS)}.")
name, flags = sys.argv[1], sys.argv[2:]
scratch = Path(tempfile.mkdtemp(prefix="shardfmt-fuzz-"))
(corpus := scratch / "corpus").mkdir()
for number, seed in enumerate(TARGETS[name][1](scratch)):
    (corpus / str(number)).write_bytes(seed)
arguments = [sys.argv[0], *DEFAULTS, f"-artifact_prefix={scratch}/", *flags, str(corpus)]
atheris.Setup(arguments, lambda data: run(name, data, scratch))
atheris.Fuzz()
