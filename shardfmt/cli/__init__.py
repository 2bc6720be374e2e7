"""The `shardfmt` command.

Commands import the library only when they run, so that `--help` answers at once.
"""

import os
import sys
import warnings

import typer

from shardfmt import __version__
from shardfmt.cli import cache, cat, convert, export, inspect, plan, report, trace, verify, versions
from shardfmt.cli.display import say
from shardfmt.errors import ShardfmtError

app = typer.Typer(
    name="shardfmt",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    *(convert.convert, inspect.inspect, cat.cat, verify.verify, plan.plan, report.report),
    *(trace.trace, export.export, versions.versions, versions.merge, versions.gc),
):
    app.command(no_args_is_help=True)(_command)
app.command()(cache.cache)


@app.callback(invoke_without_command=True)
def _top(version: bool = typer.Option(False, "--version", help="Show the version.")) -> None:
    """Convert datasets to indexed shards that stream evenly to every PyTorch rank."""
    if version:
        from shardfmt.batch import kernel
        from shardfmt.plan import packing

        kind = "compiled" if kernel.compiled and packing.compiled else "NumPy"
        print(f"shardfmt {__version__} ({kind} kernel)")
        raise typer.Exit


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", error=True)
    try:
        try:
            app(prog_name="shardfmt")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # Whoever read our output, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ShardfmtError, OSError) as error:
        say(f"Error: {error}", error=True)
        sys.exit(1)
