"""JSON that a model wrote, or that a client wrapped in a string."""

import json
from typing import Any

_DECODER = json.JSONDecoder()


def parse_json(text: str) -> Any:
    value, rest = parse_leading_json(text)
    if rest.strip():
        raise ValueError("text follows the JSON value")
    return value


def parse_leading_json(text: str) -> tuple[Any, str]:
    """A value and the text after it. Raises ValueError also for what could not be sent on: NaN, lone surrogates."""
    text = text.lstrip()
    try:
        value, end = _DECODER.raw_decode(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    to_json(value).encode()
    return value, text[end:]


def to_json(value: object) -> str:
    """Spaced as templates and models write it, so that a call reads the same when it comes back as history."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
