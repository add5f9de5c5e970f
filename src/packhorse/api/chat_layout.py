"""A chat reply in OpenAI's words."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from packhorse.api.generation import Delta
from packhorse.api.logprobs import chat_logprobs
from packhorse.api.schemas import ChatBody
from packhorse.text.reply_parser import Parsed, ReplyParser, ReplySyntax, ToolCall
from packhorse.text.tokenizer import Tokenizer


class ChatLayout:
    id_prefix = "chatcmpl"

    def __init__(self, tokenizer: Tokenizer, body: ChatBody, syntax: ReplySyntax) -> None:
        self._tokenizer = tokenizer
        self._body = body
        self._parsers = defaultdict[int, ReplyParser](lambda: ReplyParser(syntax)) if syntax.markers else None
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"

    def choice(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        index, text = deltas[0].index, "".join(delta.text for delta in deltas)
        finish_reason: str | None = deltas[-1].finish_reason
        message: dict[str, Any] = {"role": "assistant"} if deltas[0].output.prompt else {}
        if self._parsers is None:
            message["content"] = text
        else:
            parser = self._parsers[index]
            message |= self._fields(parser.add(text, last=finish_reason is not None))
            if finish_reason == "stop" and parser.call_count:
                finish_reason = "tool_calls"
        return {
            "index": index,
            "delta" if self._body.stream else "message": message,
            "logprobs": self._logprobs(deltas) if self._body.logprobs else None,
            "finish_reason": finish_reason,
        }

    def _fields(self, parsed: Parsed) -> dict[str, Any]:
        calls = [self._call(call) for call in parsed.calls if self._body.parallel_tool_calls or call.index == 0]
        fields: dict[str, Any] = {"content": parsed.content or (None if calls or parsed.reasoning else "")}
        if parsed.reasoning:
            fields["reasoning"] = fields["reasoning_content"] = parsed.reasoning  # vLLM's name, and SGLang's
        if calls:
            fields["tool_calls"] = calls
        return fields

    def _call(self, call: ToolCall) -> dict[str, Any]:
        index = {"index": call.index} if self._body.stream else {}
        return {
            **index,
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _logprobs(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        return {
            "content": [
                chat_logprobs(self._tokenizer, delta.output.token, delta.output.logprobs)
                for delta in deltas
                if delta.output.token is not None and delta.output.logprobs
            ]
        }
