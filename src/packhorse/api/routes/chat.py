"""POST /v1/chat/completions."""

import asyncio
import re

from fastapi import APIRouter, Request, Response

from packhorse.api.body import read_body
from packhorse.api.chat_layout import ChatLayout
from packhorse.api.generation import Generation, Prompt
from packhorse.api.reply import Reply
from packhorse.api.sampling import default_max_tokens, sampling_params
from packhorse.api.schemas import ChatBody
from packhorse.api.served_model import Served, ServedModel
from packhorse.errors import InvalidRequestError
from packhorse.text.reply_parser import ReplySyntax

router = APIRouter()


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request, model: Served) -> Response:
    body = await read_body(request, ChatBody)
    model.check_name(body.model)
    generation = Generation(model, body)
    prompt, syntax = await asyncio.to_thread(_prepare, model, body)
    try:
        generation.submit([prompt])
    except InvalidRequestError as error:
        raise _in_chat_terms(error, body) from None
    return Reply(generation, ChatLayout(model.text.tokenizer, body, syntax), body, model.name)


def _prepare(model: ServedModel, body: ChatBody) -> tuple[Prompt, ReplySyntax]:
    tokens = tuple(body.encode(model.text, body.messages, add_special_tokens=body.add_special_tokens))
    earlier_calls = sum(len(message.tool_calls) for message in body.messages)
    syntax = model.text.reply_syntax(tokens, body.callable_tools if body.tools else None, earlier_calls)
    max_tokens = (
        body.max_completion_tokens or body.max_tokens or default_max_tokens(model, tokens, model.text.max_new_tokens)
    )
    params = sampling_params(model, body, max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None)
    return Prompt(tokens, params, continued=False, markers=syntax.markers), syntax


def _in_chat_terms(error: InvalidRequestError, body: ChatBody) -> InvalidRequestError:
    """The engine names fields as /v1/completions does."""
    names = {"prompt": "messages", "logprobs": "top_logprobs"}
    if body.max_completion_tokens or not body.max_tokens:
        names["max_tokens"] = "max_completion_tokens"
    message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))
    return InvalidRequestError(names.get(error.field, error.field), message)
