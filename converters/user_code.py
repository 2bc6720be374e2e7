"""Loading users' Python files, sending their code to workers, and explaining its errors."""

import os
import pickle
import re
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from shardfmt.errors import UsageError

FAULTS = (Exception, SystemExit)
"""What a user's code may raise. An exit would look like success."""

_REFERENCE = re.compile(r"(?!\w+://)(.+\.py)(?::(\w+))?", re.DOTALL)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_SCRIPT = "_shardfmt_"
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in {
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        os.path.dirname(__file__),
        os.path.dirname(sys.modules["shardfmt"].__file__ or ""),
    }
)


def is_users_file(path: str) -> bool:
    """Not if it is installed, in this environment or in another that is on the path."""
    return not (path.startswith((*_LIBRARIES, "<frozen")) or _INSTALLED.search(path))


def parse_reference(text: str) -> tuple[str, str | None] | None:
    """The parts of "file.py" or "file.py:name"."""
    match = _REFERENCE.fullmatch(text)
    return (match[1], match[2]) if match else None


def load_script(file: str) -> ModuleType:
    """Run a file as a module. It can import those beside it, as a script can."""
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise UsageError(f"{file}: no such file. Check the path.")
    module = ModuleType(_SCRIPT + re.sub(r"\W", "_", path.stem))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # Not imported, since cached bytecode misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except FAULTS as error:
        raise UsageError(f"{file} cannot be loaded: {explained(error)}") from error
    cloudpickle.register_pickle_by_value(module)  # Workers then need no copy of the file.
    return module


def named_in(file: str, name: str) -> Any:
    if not hasattr(module := load_script(file), name):
        raise UsageError(f"{file} defines no {name!r}. Check the name.")
    return getattr(module, name)


def function_of(option: str, value: Any) -> Any:
    """Check a user's function argument, and load it if it is given as "file.py:function"."""
    if isinstance(value, str) and (reference := parse_reference(value)) and reference[1]:
        value = named_in(reference[0], reference[1])
    if value is not None and not callable(value):
        raise UsageError(f"{option} must be a function or FILE.py:FUNCTION, not {value!r:.80}.")
    return value


def explained(error: BaseException) -> str:
    """An error from a user's code in one line, since a worker's traceback is not shown."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if file == "<dynamic-code>":  # cloudpickle drops the name from the code that it sends.
            file = frame.f_globals.get("__file__", file)
        if is_users_file(file):
            place = f" ({os.path.basename(file)}, line {line})"
    return f"{type(error).__name__}: {error}{place}"


def pickled(value: Any) -> bytes:
    try:
        scripts = {n: m.__file__ for n, m in sys.modules.copy().items() if n.startswith(_SCRIPT)}
        return pickle.dumps((scripts, cloudpickle.dumps(value)))
    except Exception as error:  # Any object's own code may run.
        raise UsageError(
            f"The work cannot be sent to another process: {error}.\nOpen files and connections "
            "inside the builder's generator or the function, or pass --workers 1 (workers=1)."
        ) from None


def unpickled(data: bytes) -> Any:
    """Load, in a worker, what its own driver has pickled. It is never used on data."""
    scripts, value = pickle.loads(data)
    # Their code comes by value, but Hugging Face looks up their modules and files.
    for name, file in scripts.items():
        sys.modules.setdefault(name, ModuleType(name)).__file__ = file
    try:
        return pickle.loads(value)
    except ImportError as error:
        raise UsageError(
            f"A worker cannot load the work: {error}.\nInstall that module there, or pass "
            "--workers 1 (workers=1)."
        ) from None
