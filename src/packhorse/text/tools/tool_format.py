"""What a family's way of calling tools must define."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from packhorse.text.chat_template import Message

Tool = Mapping[str, Any]
"""As OpenAI declares one: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]

    @classmethod
    def from_json(cls, value: object) -> "Call":
        match value:
            case {"name": str(name), "arguments": dict(arguments)} if name:
                return cls(name, arguments)
            case {"name": str(name), **rest} if name and not rest:
                return cls(name, {})
        raise ValueError("not a name with arguments")


class ToolFormat(ABC):
    model_types: tuple[str, ...]
    signature: str
    """Text by which to know a chat template that teaches this format."""
    openings: tuple[str, ...]
    closing: str | None
    """None if calls run to the end of the reply."""
    other_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.openings, *self.other_markers, *([self.closing] if self.closing else []))

    @abstractmethod
    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[list[Call], str]:
        """The calls between an opening and its closing, and any text after them. Raises ValueError if malformed."""

    def call_id(self, name: str, number: int) -> str:
        """`number` counts the calls of the whole conversation."""
        return f"call_{uuid.uuid4().hex[:24]}"

    def history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages, with earlier calls as the template needs them."""
        return messages

    def template_variables(self, tools: Sequence[Tool]) -> dict[str, Any]:
        return {"tools": tools}


def parameter_schemas(tool: Tool) -> Mapping[str, Any]:
    match tool["function"]:
        case {"parameters": {"properties": dict(schemas)}}:
            return schemas
    return {}
