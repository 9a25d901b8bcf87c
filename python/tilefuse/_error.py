from __future__ import annotations


class Error(Exception):
    """A failure, whose message names the file, node, input or option at fault.

    `kind` is "invalid_model", "unsupported", "invalid_plan", "invalid_argument", "io", "out_of_memory",
    "rank_failure", "device" or "internal". Later releases may add kinds.
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self._message = message

    def __str__(self) -> str:
        return self._message
