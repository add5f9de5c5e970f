"""Tools in the TypeScript that Kimi K2.5 and later were trained on. Its oddities, such as `True`, are kept."""

from collections.abc import Mapping, Sequence
from typing import Any

from packhorse.text.strict_json import to_json
from packhorse.text.tools.tool_format import Tool

_STEP = "  "
_SELF = "parameters"
_UNION_MEMBERS = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def declare_in_typescript(tools: Sequence[Tool]) -> str:
    """Raises ValueError if a schema has no such form."""
    try:
        functions = "\n".join(_Declaration().of(tool["function"]) for tool in tools)
    except (AttributeError, KeyError, TypeError, RecursionError) as error:  # schemas come unchecked
        raise ValueError("a schema is malformed") from error
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


class _Declaration:
    """One function's, with an interface for each schema that it refers to."""

    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._is_recursive = False

    def of(self, function: Mapping[str, Any]) -> str:
        parameters = function.get("parameters") or {}
        argument, interfaces = self._object(parameters, ""), ""
        if self._is_recursive:
            fields = self._fields(parameters, _STEP)
            argument, interfaces = _SELF, f"interface {_SELF} {_braces(list(fields.values()), '')}\n"
        for name, schema in list(self._definitions.items()):
            interfaces += f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}\n"
        return (
            f"{interfaces}{_comment(function.get('description'), '')}type {function['name']} = (_: {argument}) => any;"
        )

    def _type(self, schema: Any, indent: str) -> str:
        match schema:
            case {"$ref": reference}:
                return self._reference(reference)
            case {"anyOf": options}:
                return " | ".join(self._type(option, indent) for option in options)
            case {"enum": values}:
                return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
            case {"type": list(names)}:
                return " | ".join(_UNION_MEMBERS[name] for name in names)
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                return self._array(schema.get("items") or {}, indent)
            case {"type": str(name)}:
                return "number" if name == "integer" else name
            case False:
                return "null"
            case _ if schema is True or schema == {}:
                return "any"
        raise ValueError("a schema has no type")

    def _reference(self, reference: str) -> str:
        if reference == "#":
            self._is_recursive = True
            return _SELF
        name = reference.rpartition("/")[2]
        if not reference.startswith("#/$defs/") or name not in self._definitions:
            raise ValueError(f"{reference} is not among the definitions")
        return name

    def _object(self, schema: Mapping[str, Any], indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner, others = indent + _STEP, []
        if (extra := schema.get("additionalProperties")) is not None:
            others = [f"{inner}[k: string]: {'never' if extra is False else self._type(extra, inner)}"]
        fields = self._fields(schema, inner)
        required_first = sorted(fields, key=lambda name: (name not in schema.get("required", ()), name))
        return _braces([fields[name] for name in required_first] + others, indent)

    def _fields(self, schema: Mapping[str, Any], indent: str) -> dict[str, str]:
        fields = {}
        for name, field in schema.get("properties", {}).items():
            mark = "" if name in schema.get("required", ()) else "?"
            comments = _notes(field, indent) + _default(field, indent)
            fields[name] = f"{comments}{indent}{name}{mark}: {self._type(field, indent)}"
        return fields

    def _array(self, item: Any, indent: str) -> str:
        inner = indent + _STEP
        if notes := _notes(item, inner):
            return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"


def _braces(members: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"


def _notes(schema: Any, indent: str) -> str:
    """The description and, for a plain type, its limits."""
    if isinstance(schema, bool):
        return ""
    is_plain = isinstance(schema.get("type"), str) and schema.keys().isdisjoint(("$ref", "anyOf", "enum"))
    keys = _LIMITS.get(schema["type"], ()) if is_plain else ()
    limits = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description"), indent) + (f"{indent}// {limits}\n" if limits else "")


def _default(schema: Any, indent: str) -> str:
    if isinstance(schema, bool) or (value := schema.get("default")) is None:
        return ""
    return f"{indent}// Default: {value if isinstance(value, bool) else to_json(value)}\n"


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
