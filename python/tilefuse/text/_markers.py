"""Finds strings in a text that comes in pieces."""

from __future__ import annotations

from collections.abc import Sequence


class MarkerSearch:
    """Passes on the text before the first marker, and holds back what may turn out to start one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self.is_found = False
        self.held = ""
        """Once a marker is found, all the text from its start on."""

    def add(self, piece: str) -> str:
        if not self._markers:
            return piece
        text, end = self.held + piece, 0
        if not self.is_found:
            spans = [(at + len(marker), at) for marker in self._markers if (at := text.find(marker)) >= 0]
            self.is_found = bool(spans)
            # The marker that ends first wins, however the text was cut into pieces.
            end = min(spans)[1] if spans else self._possible_start(text)
        self.held = text[end:]
        return text[:end]

    def _possible_start(self, text: str) -> int:
        tails = (text[start:] for start in range(len(text)))
        tail = next((tail for tail in tails if any(marker.startswith(tail) for marker in self._markers)), "")
        return len(text) - len(tail)
