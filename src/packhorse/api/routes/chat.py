"""POST /v1/chat/completions."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from packhorse.api.body import read_body
from packhorse.api.generation import Delta, Generation, Prompt
from packhorse.api.logprobs import chat_logprobs
from packhorse.api.reply import Reply
from packhorse.api.sampling import default_max_tokens, sampling_params
from packhorse.api.schemas import ChatBody
from packhorse.api.served_model import Served, ServedModel
from packhorse.errors import InvalidRequestError
from packhorse.text.tokenizer import Tokenizer

router = APIRouter()


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request, model: Served) -> Response:
    body = await read_body(request, ChatBody)
    model.check_name(body.model)
    generation = Generation(model, body)
    prompt = await asyncio.to_thread(_prompt, model, body)
    try:
        generation.submit([prompt])
    except InvalidRequestError as error:
        raise _in_chat_terms(error, body) from None
    return Reply(generation, _ChatLayout(model.text.tokenizer, body), body, model.name)


def _prompt(model: ServedModel, body: ChatBody) -> Prompt:
    tokens = tuple(
        model.text.encode_chat(
            [message.for_template() for message in body.messages],
            add_generation_prompt=body.add_generation_prompt,
            add_special_tokens=body.add_special_tokens,
        )
    )
    max_tokens = (
        body.max_completion_tokens or body.max_tokens or default_max_tokens(model, tokens, model.text.max_new_tokens)
    )
    params = sampling_params(model, body, max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None)
    return Prompt(tokens, params, continued=False)


def _in_chat_terms(error: InvalidRequestError, body: ChatBody) -> InvalidRequestError:
    """The engine names fields as /v1/completions does."""
    names = {"prompt": "messages", "logprobs": "top_logprobs"}
    if body.max_completion_tokens or not body.max_tokens:
        names["max_tokens"] = "max_completion_tokens"
    message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))
    return InvalidRequestError(names.get(error.field, error.field), message)


class _ChatLayout:
    id_prefix = "chatcmpl"

    def __init__(self, tokenizer: Tokenizer, body: ChatBody) -> None:
        self._tokenizer = tokenizer
        self._body = body
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"

    def choice(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        role = {"role": "assistant"} if deltas[0].output.prompt else {}
        return {
            "index": deltas[0].index,
            "delta" if self._body.stream else "message": {**role, "content": "".join(delta.text for delta in deltas)},
            "logprobs": self._logprobs(deltas) if self._body.logprobs else None,
            "finish_reason": deltas[-1].finish_reason,
        }

    def _logprobs(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        return {
            "content": [
                chat_logprobs(self._tokenizer, delta.output.token, delta.output.logprobs)
                for delta in deltas
                if delta.output.token is not None and delta.output.logprobs
            ]
        }
