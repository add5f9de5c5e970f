"""The text of one request's outputs, and where it ends."""

from packhorse.engine.request import FinishReason, Output
from packhorse.text.detokenizer import Detokenizer
from packhorse.text.stop_strings import StopStrings


class Continuation:
    def __init__(self, detokenizer: Detokenizer, stops: StopStrings, *, min_tokens: int, keep_stop_token: bool) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._min_tokens = min_tokens
        self._keep_stop_token = keep_stop_token
        self._tokens = 0
        self.characters = 0
        """How many have been decoded, shown or not: the offset of the next token."""
        self.finish_reason: FinishReason | None = None
        """A stop string sets this before the engine does. The caller must then cancel the request."""

    def add(self, output: Output) -> str:
        """The text to show for this output."""
        piece = ""
        if output.token is not None:
            self._tokens += 1
            if output.finish_reason != "stop" or self._keep_stop_token:
                piece = self._detokenizer.add(output.token)
        if output.finish_reason:
            piece += self._detokenizer.flush()
        self.characters += len(piece)

        text = self._stops.add(piece, may_stop=self._tokens > self._min_tokens)
        self.finish_reason = "stop" if self._stops.found else output.finish_reason
        return text + self._stops.flush() if self.finish_reason else text
