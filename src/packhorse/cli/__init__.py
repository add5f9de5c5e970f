"""The `packhorse` command. One file a subcommand, for parsing and printing only."""

import logging
import sys
from typing import Annotated, NoReturn

import typer

from packhorse import __version__
from packhorse.cli.serve import serve
from packhorse.errors import PackhorseError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"packhorse {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve large mixture-of-experts, long-context models on tight memory."""


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("packhorse").setLevel(logging.INFO)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="packhorse", standalone_mode=False))
    except typer.TyperException as error:
        _fail(f"{error.format_message()} See --help.", status=2)
    except PackhorseError as error:
        _fail(str(error), status=1)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
