"""The routes."""

from collections.abc import Callable
from functools import partial

import fastapi
from fastapi import FastAPI, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from keelrl_agents.exchange import Exchange, json_response
from keelrl_agents.protocol import MAX_BODY_BYTES, AnyRequest, ApiError, ChatRequest, CompletionRequest, GenerateRequest
from keelrl_agents.responses import ChatWriter, TextWriter, TokenWriter, Writer
from keelrl_agents.session import Session


def make_app(session_of: Callable[[str], Session | None]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)

    def authorized(http: fastapi.Request) -> Session:
        session = session_of(http.headers.get("authorization", "").partition(" ")[2].strip())
        if session is None:
            raise ApiError(401, "The API key is missing or wrong, or its episode is over.", "invalid_api_key")
        return session

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/v1/models")
    async def models(http: fastapi.Request) -> Response:
        model = authorized(http).model
        card = {"id": model.name, "object": "model", "created": 0, "owned_by": "keelrl"}
        return json_response({"object": "list", "data": [card | {"max_model_len": model.max_length}]})

    async def sample(body: type[AnyRequest], writer: type[Writer], http: fastapi.Request) -> Response:
        session = authorized(http)
        request = _validated(await _body(http), body)
        session.check_model(request.model)
        return await Exchange(session, request, writer).respond(http)

    app.add_route("/v1/chat/completions", partial(sample, ChatRequest, ChatWriter), ["POST"])
    app.add_route("/v1/completions", partial(sample, CompletionRequest, TextWriter), ["POST"])
    app.add_route("/inference/v1/generate", partial(sample, GenerateRequest, TokenWriter), ["POST"])
    return app


async def _body(http: fastapi.Request) -> bytearray:
    too_large = ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return body


def _validated(body: bytearray, kind: type[AnyRequest]) -> AnyRequest:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = str(first["loc"][0]) if first["loc"] else None
        raise ApiError(400, f"{field or 'The body'}: {first['msg']}.", param=field) from None


async def _error_response(_http: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. For chat, use POST /v1/chat/completions.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server has failed. Its log says why.")
    return json_response(error.body, error.status)
