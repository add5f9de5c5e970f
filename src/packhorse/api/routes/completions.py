"""POST /v1/completions."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response

from packhorse.api.body import read_body
from packhorse.api.generation import Delta, Generation, Prompt
from packhorse.api.logprobs import ScoredToken, completion_logprobs
from packhorse.api.reply import Reply
from packhorse.api.sampling import default_max_tokens, sampling_params
from packhorse.api.schemas import CompletionBody
from packhorse.api.served_model import Served, ServedModel
from packhorse.engine.request import check_token_ids
from packhorse.text.detokenizer import Detokenizer, token_offsets
from packhorse.text.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 16

router = APIRouter()


@dataclass(frozen=True, slots=True)
class _Echo:
    """What goes ahead of the generated text: nothing, unless `echo` is set."""

    text: str = ""
    tokens: Sequence[int] = ()
    offsets: Sequence[int] = ()


@router.post("/v1/completions")
async def create_completion(request: Request, model: Served) -> Response:
    body = await read_body(request, CompletionBody)
    model.check_name(body.model)
    generation = Generation(model, body)
    prompts, echoes = await asyncio.to_thread(_prepare, model, body)
    generation.submit(prompts)
    return Reply(generation, _CompletionLayout(model.text.tokenizer, body, echoes), body, model.name)


def _prepare(model: ServedModel, body: CompletionBody) -> tuple[list[Prompt], list[_Echo]]:
    prompts = [_prompt(model, body, sent) for sent in body.prompt]
    echoes = [
        _echo(model, sent, prompt.tokens) if body.echo else _Echo()
        for sent, prompt in zip(body.prompt, prompts, strict=True)
    ]
    return prompts, echoes


def _prompt(model: ServedModel, body: CompletionBody, sent: str | list[int]) -> Prompt:
    if isinstance(sent, str):
        sent = model.text.tokenizer.encode(sent, add_special_tokens=body.add_special_tokens)
    tokens = tuple(sent)
    max_tokens = default_max_tokens(model, tokens, _DEFAULT_MAX_TOKENS) if body.max_tokens is None else body.max_tokens
    params = sampling_params(
        model, body, max_tokens=max_tokens, logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None
    )
    return Prompt(tokens, params, continued=True)


def _echo(model: ServedModel, sent: str | list[int], tokens: Sequence[int]) -> _Echo:
    check_token_ids("prompt", tokens, model.service.info.vocab_size)  # the engine has not seen them yet
    tokenizer = model.text.tokenizer
    # Not flushed: if the ids end within a character, the continuation completes it.
    text = sent if isinstance(sent, str) else Detokenizer(tokenizer).extend(tokens)
    return _Echo(text, tokens, token_offsets(tokenizer, tokens, text))


class _CompletionLayout:
    id_prefix = "cmpl"
    object_name = "text_completion"

    def __init__(self, tokenizer: Tokenizer, body: CompletionBody, echoes: list[_Echo]) -> None:
        self._tokenizer = tokenizer
        self._body = body
        self._echoes = echoes

    def choice(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        first = deltas[0]
        echo = self._echoes[first.index // self._body.n]
        scored = self._body.logprobs is not None
        return {
            "index": first.index,
            "text": (echo.text if first.output.prompt else "") + "".join(delta.text for delta in deltas),
            "logprobs": completion_logprobs(self._tokenizer, _scored_tokens(echo, deltas)) if scored else None,
            "finish_reason": deltas[-1].finish_reason,
        }


def _scored_tokens(echo: _Echo, deltas: Sequence[Delta]) -> Iterator[ScoredToken]:
    if report := deltas[0].output.prompt:
        yield from map(ScoredToken, echo.tokens, [None, *(report.logprobs or ())], echo.offsets)
    for delta in deltas:
        if delta.output.token is not None:
            yield ScoredToken(delta.output.token, delta.output.logprobs, len(echo.text) + delta.offset)
