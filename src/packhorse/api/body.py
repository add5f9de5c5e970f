"""From a request's bytes to a checked body, or to an error that names the field."""

import json
from typing import Any, TypeVar

from fastapi import Request
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from packhorse.api.errors import ApiError
from packhorse.api.schemas import Body
from packhorse.api.unsupported import refuse_unsupported
from packhorse.errors import InvalidRequestError

MAX_BODY_BYTES = 16 << 20

BodyT = TypeVar("BodyT", bound=Body)


async def read_body(request: Request, schema: type[BodyT]) -> BodyT:
    """The Content-Type is not consulted, since `curl -d` calls everything a form."""
    fields = _parse(await _receive(request))
    refuse_unsupported({name: value for name, value in fields.items() if name not in schema.model_fields})
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field, *rest = first["loc"]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in rest)
        reason = first["msg"].removeprefix("Value error, ")
        raise InvalidRequestError(str(field), f"{field}{path}: {reason}.") from None


async def _receive(request: Request) -> bytearray:
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise ApiError(413, f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    except ClientDisconnect:
        raise ApiError(400, "The connection closed within the request body.") from None
    return data


def _parse(data: bytearray) -> dict[str, Any]:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The request body must be a JSON object.")
    for name, value in fields.items():
        _check_encodable(name.encode(errors="backslashreplace").decode(), value)  # an error must be able to quote it
    return fields


def _check_encodable(name: str, value: object) -> None:
    """Python's parser lets through values that JSON or UTF-8 cannot hold. Writing them out finds them at any depth."""
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(name, f"{name} holds a lone surrogate, which is not valid Unicode.") from None
    except ValueError:
        raise InvalidRequestError(name, f"{name} holds a number that is not finite.") from None
    except RecursionError:
        raise InvalidRequestError(name, f"{name} is nested too deeply.") from None
