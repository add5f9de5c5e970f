"""Puts the routes together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from packhorse.api.auth import RequireApiKey
from packhorse.api.errors import HANDLED_ERRORS, answer_error
from packhorse.api.routes import chat, completions, models, operations, tokens
from packhorse.api.served_model import ServedModel
from packhorse.engine.service import Service
from packhorse.text.model_text import ModelText


def create_app(service: Service, text: ModelText, *, model_name: str, api_key: str | None) -> FastAPI:
    """The app starts the service when it starts, and stops it when it stops."""
    model = ServedModel(model_name, service, text)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        model.dispatcher.start()
        try:
            yield
        finally:
            model.dispatcher.stop()

    # Routes read their own bodies, so FastAPI's generated documents would describe none of them.
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.model = model
    for routes in (chat, completions, models, operations, tokens):
        app.include_router(routes.router)
    for kind in HANDLED_ERRORS:
        app.add_exception_handler(kind, answer_error)
    if api_key:
        app.add_middleware(RequireApiKey, api_key)
    return app
