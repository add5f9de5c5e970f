"""The bodies that clients send. Types are checked here, and the ranges of sampling parameters by the engine."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, Strict, model_validator

from packhorse.errors import InvalidRequestError
from packhorse.text.model_text import ModelText
from packhorse.text.strict_json import parse_json

MAX_N = 128
MAX_CHOICES = 256
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: object) -> object:
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(_is_prompt, value)):
        return value
    raise ValueError("Input should be a string, a list of token ids, or a list of either")


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


def _as_text(content: object) -> str:
    """Templates expect a string, and would print a null or a list of parts as Python does, or throw."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(map(_part_text, content))
    raise ValueError("Input should be a string or a list of content parts")


def _part_text(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in ("text", "refusal"):
            raise ValueError(f"Parts of type {kind!r} are not supported; this server reads only text")
    raise ValueError('A part should look like {"type": "text", "text": "..."}')


def _as_tool(tool: object) -> object:
    """Left as it was sent, since templates print it and the order of its keys shows."""
    match tool:
        case {"type": "function", "function": {"strict": True}}:
            raise ValueError("strict is not supported, since arguments are not held to the schema. Leave it out")
        case {"type": "function", "function": {"name": str(name), **rest}} if name:
            if not isinstance(rest.get("parameters"), dict | None):
                raise ValueError("parameters should be a JSON schema")
            return tool
    raise ValueError('A tool should look like {"type": "function", "function": {"name": "..."}}')


def _as_tool_choice(choice: object) -> object:
    if choice not in ("auto", "none"):
        raise ValueError('Only "auto" and "none" are supported; a call cannot be forced')
    return choice


def _as_tool_call(call: object) -> object:
    """OpenAI sends arguments as a string of JSON, and templates expect an object."""
    match call:
        case {"id": str(call_id), "function": {"name": str(name), **rest}}:
            arguments = rest.get("arguments") or {}
            if isinstance(arguments, str):
                arguments = parse_json(arguments)
            if not isinstance(arguments, dict):
                raise ValueError("arguments should hold a JSON object")
            return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    raise ValueError('A call should look like {"id": "...", "function": {"name": "...", "arguments": "{}"}}')


Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Tools = Annotated[list[Annotated[dict[str, Any], PlainValidator(_as_tool)]], Field(fail_fast=True)]
ToolCalls = Annotated[list[Annotated[dict[str, Any], PlainValidator(_as_tool_call)]], Field(fail_fast=True)]


class _Schema(BaseModel):
    """Unknown fields are ignored, and a null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        return {name: value for name, value in fields.items() if value is not None}


class Message(_Schema):
    model_config = ConfigDict(extra="allow")  # templates read `name` and more

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str, PlainValidator(_as_text)] = ""
    tool_calls: ToolCalls = Field(default_factory=list)
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""

    def for_template(self) -> dict[str, Any]:
        # "developer" is OpenAI's newer name for a role that templates know as "system".
        role = "system" if self.role == "developer" else self.role
        reasoning = self.reasoning or self.reasoning_content
        optional = {
            "tool_calls": self.tool_calls,
            "tool_call_id": self.tool_call_id,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
        }
        present = {name: value for name, value in optional.items() if value}  # templates ask what is defined
        return {"role": role, "content": self.content, **(self.model_extra or {}), **present}


Messages = Annotated[list[Message], Field(min_length=1, fail_fast=True)]


class StreamOptions(_Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(_Schema):
    model: str = ""


class TemplateBody(Body):
    """The fields that shape the prompt made from messages."""

    tools: Tools = Field(default_factory=list)
    tool_choice: Annotated[str, PlainValidator(_as_tool_choice)] = "auto"
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool = True

    @property
    def callable_tools(self) -> Tools:
        return self.tools if self.tool_choice == "auto" else []

    def encode(self, text: ModelText, messages: Messages, *, add_special_tokens: bool) -> list[int]:
        return text.encode_chat(
            [message.for_template() for message in messages],
            tools=self.callable_tools,
            template_variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            add_special_tokens=add_special_tokens,
        )

    @model_validator(mode="after")
    def _check_template_kwargs(self) -> Self:
        for name in ("messages", "tools", "add_generation_prompt"):
            if name in self.chat_template_kwargs:
                message = f"chat_template_kwargs may not set {name}. Send it as a field of the request."
                raise InvalidRequestError("chat_template_kwargs", message)
        return self


class GenerationBody(Body):
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: int = 1
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    cache_salt: str | None = None

    # None leaves the choice to the model's generation_config.json.
    temperature: float | None = None
    top_k: Int64 | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[Annotated[int, Strict(False)], float] = Field(default_factory=dict)  # JSON's keys are strings
    seed: int | None = None

    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: TokenIds = Field(default_factory=list)
    stop: Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS), BeforeValidator(_as_list)] = Field(
        default_factory=list
    )
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of > self.n:
            raise InvalidRequestError("best_of", "best_of above n is not supported. Leave it out.")
        return self


class CompletionBody(GenerationBody):
    prompt: Annotated[list[str | list[int]], PlainValidator(_as_prompts)]
    max_tokens: Int64 | None = None
    logprobs: Annotated[int | None, BeforeValidator(lambda value: None if value is False else value)] = None
    echo: bool = False
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if (choices := len(self.prompt) * self.n) > MAX_CHOICES:
            message = f"The size of prompt's batch times n is {choices}; the limit is {MAX_CHOICES}."
            raise InvalidRequestError("prompt", message)
        return self


class ChatBody(GenerationBody, TemplateBody):
    messages: Messages
    max_completion_tokens: Annotated[Int64, Field(ge=1)] | None = None
    max_tokens: Annotated[Int64, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False  # the template writes them

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "top_logprobs needs logprobs to be true.")
        if self.echo:
            raise InvalidRequestError("echo", "echo is not supported in chat. Use /v1/completions.")
        return self


class TokenizeBody(TemplateBody):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: TokenIds
