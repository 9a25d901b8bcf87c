"""What the commands show beside their results: notes, progress bars and errors, all on standard error."""

from __future__ import annotations

import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tilefuse._compile import Reporter
from tilefuse._error import Error

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"


def printable(text: str) -> str:
    """Spells out the characters that would control a terminal."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress_bar(title: str) -> Iterator[Reporter]:
    """It shows only on a terminal, and leaves no line behind."""
    from tqdm import tqdm  # type: ignore[import-untyped]

    with tqdm(desc=title, total=1, bar_format=_BAR, leave=False, disable=None, miniters=0) as bar:

        def report(stage: str, fraction: float) -> None:
            bar.set_description_str(f"{title}: {stage}", refresh=False)
            bar.update(fraction - bar.n)

        yield report


@contextmanager
def errors_as_lines() -> Iterator[None]:
    """Ends the program with one line in place of a traceback."""
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f"tilefuse: error: this needs the Python package {error.name!r}, which is not installed")
    except (Error, OSError) as error:
        sys.exit("tilefuse: error: " + printable(" ".join(str(error).splitlines())))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
