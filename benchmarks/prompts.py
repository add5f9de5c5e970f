"""Prompts of natural text. Random ids would reach a mixture's experts in a pattern that no user's prompt does."""

from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer


class Corpus:
    """A tokenized text: by default the language reference that comes with Python."""

    def __init__(self, checkpoint: Path, text: str | None = None) -> None:
        if text is None:
            text = " ".join(word for topic in topics.values() for word in topic.split())
        tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        self._tokens: list[int] = tokenizer.encode(text, add_special_tokens=False).ids

    def prompts(self, count: int, length: int) -> list[list[int]]:
        """`count` passages of `length` tokens, spread evenly over the text."""
        stride = len(self._tokens) // count
        if stride < length:
            raise SystemExit(f"The text has {len(self._tokens)} tokens; {count} prompts of {length} need a longer one.")
        return [self._tokens[index * stride :][:length] for index in range(count)]
