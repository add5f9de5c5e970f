"""Qwen3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from collections.abc import Sequence

from packhorse.text.strict_json import parse_json
from packhorse.text.tools.tool_format import Call, Tool, ToolFormat


class Qwen(ToolFormat):
    model_types = ("qwen3", "qwen3_moe")
    signature = '"arguments":'  # Qwen3-Coder has the same tags, with XML between them
    openings = ("<tool_call>",)
    closing = "</tool_call>"

    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[list[Call], str]:
        return [Call.from_json(parse_json(text))], ""
