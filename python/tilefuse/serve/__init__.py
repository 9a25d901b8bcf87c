"""`tilefuse serve`: a model behind OpenAI's API or KServe's. It needs the extra `tilefuse[serve]`."""

from __future__ import annotations

from tilefuse._error import Error
from tilefuse._terminal import errors_as_lines
from tilefuse.serve._flags import parse_flags

__all__ = ["main"]


def main(argv: list[str]) -> None:
    """Serves until SIGTERM or SIGINT. `argv` is what follows `tilefuse serve`."""
    arguments = parse_flags(argv)
    with errors_as_lines():
        try:
            from tilefuse.serve._process import serve  # Here, so that --help needs no extra.
        except ModuleNotFoundError as error:
            problem = f"serving needs the package {error.name!r}: pip install 'tilefuse[serve]'"
            raise Error("unsupported", problem) from error
        serve(arguments)
