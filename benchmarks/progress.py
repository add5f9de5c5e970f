"""Progress lines. They go to standard error, so that standard output holds the report alone."""

import sys


def progress(message: str) -> None:
    print(message, file=sys.stderr)
