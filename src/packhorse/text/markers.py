"""Finding markers, such as `</think>`, in text that arrives in pieces."""

import re
from collections.abc import Collection


class MarkerSplitter:
    """No marker may contain another, or the result would depend on how the text was split."""

    def __init__(self, markers: Collection[str]) -> None:
        self._pattern = re.compile(f"({'|'.join(map(re.escape, markers))})")
        self._beginnings = {marker[:length] for marker in markers for length in range(len(marker))}
        self._longest = max(map(len, markers))
        self._held = ""

    def add(self, piece: str, *, last: bool) -> list[str]:
        """Whole markers and the texts between them. An end that could still grow into a marker is held back."""
        *parts, tail = self._pattern.split(self._held + piece)
        starts = range(len(tail) if last else max(0, len(tail) - self._longest), len(tail) + 1)
        safe = next(start for start in starts if tail[start:] in self._beginnings)
        self._held = tail[safe:]
        return [part for part in (*parts, tail[:safe]) if part]

    def blank_out(self, text: str) -> str:
        """A space stands in for each marker, so that the words on either side stay apart."""
        return self._pattern.sub(" ", text)
