"""What the server needs of a tokenizer, whichever library is behind it."""

from typing import Protocol


class Tokenizer(Protocol):
    """There is no `decode`: text is rebuilt from `token_bytes`, which works as well one token at a time."""

    @property
    def adds_leading_space(self) -> bool:
        """Whether a text's first token gains a space that was never written, as in SentencePiece."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Releases the GIL, so that a thread can encode a long text while streams run."""

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for within a text. Empty for an unknown id: models pad their vocabularies."""

    def is_special(self, token: int) -> bool: ...
