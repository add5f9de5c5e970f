"""The tokenizer, for clients that have none of their own."""

import asyncio

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse

from packhorse.api.body import read_body
from packhorse.api.schemas import DetokenizeBody, TokenizeBody
from packhorse.api.served_model import Served
from packhorse.engine.request import check_token_ids
from packhorse.errors import InvalidRequestError
from packhorse.text.detokenizer import detokenize
from packhorse.text.model_text import ModelText

router = APIRouter()


@router.post("/tokenize")
async def text_to_tokens(request: Request, model: Served) -> JSONResponse:
    body = await read_body(request, TokenizeBody)
    model.check_name(body.model)
    tokens = await asyncio.to_thread(_encode, model.text, body)
    return JSONResponse({"count": len(tokens), "max_model_len": model.service.info.max_model_len, "tokens": tokens})


@router.post("/detokenize")
async def tokens_to_text(request: Request, model: Served) -> JSONResponse:
    body = await read_body(request, DetokenizeBody)
    model.check_name(body.model)
    check_token_ids("tokens", body.tokens, model.service.info.vocab_size)
    return JSONResponse({"prompt": await asyncio.to_thread(detokenize, model.text.tokenizer, body.tokens)})


@router.get("/tokenizer_info")
async def tokenizer_info(model: Served) -> JSONResponse:
    tokens = {"bos_token": None, "eos_token": None, "pad_token": None, **model.text.special_tokens}
    template = model.text.chat_template
    return JSONResponse({**tokens, "chat_template": template.source if template else None})


def _encode(text: ModelText, body: TokenizeBody) -> list[int]:
    """With the defaults of the route that would take this input, so that counts agree with its usage."""
    if body.prompt is not None and body.messages is None:
        return text.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)
    if body.messages is not None and body.prompt is None:
        return body.encode(text, body.messages, add_special_tokens=body.add_special_tokens is True)
    raise InvalidRequestError("prompt", "Send exactly one of prompt and messages.")
