"""GLM: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>`.

Up to 4.6, a newline follows the name and each key and value.
"""

import re
from collections.abc import Sequence
from typing import Any

from packhorse.text.strict_json import parse_json
from packhorse.text.tools.tool_format import Call, Tool, ToolFormat, parameter_schemas

_NAME = re.compile(r"\s*([\w.:/-]+)\s*")
_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)", re.DOTALL)
_SCHEMA_TYPES: dict[type, set[str]] = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class Glm(ToolFormat):
    model_types = ("glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
    signature = "<arg_key>"
    openings = ("<tool_call>",)
    closing = "</tool_call>"
    other_markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[list[Call], str]:
        if not (found := _NAME.match(text)):
            raise ValueError("no name")
        name, arguments = found[1], {}
        tool = next((tool for tool in tools if tool["function"]["name"] == name), None)
        while found.end() < len(text):
            if not (found := _ARGUMENT.match(text, found.end())):
                raise ValueError("not a key with a value")
            key = found[1].strip()
            arguments[key] = _value(found[2], _types(parameter_schemas(tool).get(key), tool) if tool else set())
        return [Call(name, arguments)], ""


def _value(text: str, types: set[str]) -> Any:
    """Strings are written bare and the rest as JSON, so only the schema tells "10" from 10."""
    try:
        value = parse_json(text)
    except ValueError:
        return text
    is_string = isinstance(value, str) or ("string" in types and types.isdisjoint(_SCHEMA_TYPES[type(value)]))
    return text if is_string else value


def _types(schema: object, tool: Tool | None) -> set[str]:
    """Those that a schema allows. One reference is followed, into `tool`, and no more, since they may loop."""
    match schema, tool:
        case {"type": str(name)}, _:
            return {name}
        case {"type": list(names)}, _:
            return set(map(str, names))
        case {"enum": list(values)}, _:
            return {name for value in values for name in _SCHEMA_TYPES[type(value)]}
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}, _:
            return {name for option in options for name in _types(option, tool)}
        case {"$ref": str(reference)}, {"function": {"parameters": {"$defs": dict(definitions)}}}:
            return _types(definitions.get(reference.removeprefix("#/$defs/")), None)
    return set()
