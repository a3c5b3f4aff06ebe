"""The routes."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import fastapi
from fastapi import FastAPI, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from keelrl_agents.exchange import Exchange, as_api_errors, json_response
from keelrl_agents.protocol import MAX_BODY_BYTES, ApiError, ChatRequest, CompletionRequest, GenerateRequest, Request
from keelrl_agents.responses import ChatWriter, TextWriter, TokenWriter
from keelrl_agents.session import Session

Body = TypeVar("Body", bound=Request)


def make_app(session_of: Callable[[str], Session | None]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)

    def authorized(http: fastapi.Request) -> Session:
        session = session_of(http.headers.get("authorization", "").partition(" ")[2].strip())
        if session is None:
            raise ApiError(401, "The API key is missing or wrong, or its episode is over.", "invalid_api_key")
        return session

    async def read(http: fastapi.Request, kind: type[Body]) -> tuple[Session, Body]:
        session = authorized(http)
        request = _validated(await _body(http), kind)
        session.check_model(request.model)
        return session, request

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/v1/models")
    async def models(http: fastapi.Request) -> Response:
        model = authorized(http).model
        card = {"id": model.name, "object": "model", "created": 0, "owned_by": "keelrl"}
        return json_response({"object": "list", "data": [card | {"max_model_len": model.max_length}]})

    @app.post("/v1/chat/completions")
    async def chat(http: fastapi.Request) -> Response:
        session, request = await read(http, ChatRequest)
        with as_api_errors(session):
            prompt = await asyncio.to_thread(session.chat_prompt, request)
        return await Exchange(session, request, request, [prompt], ChatWriter).respond(http)

    @app.post("/v1/completions")
    async def completions(http: fastapi.Request) -> Response:
        session, request = await read(http, CompletionRequest)
        with as_api_errors(session):
            prompts = [await asyncio.to_thread(session.text_prompt, prompt) for prompt in request.prompts]
        return await Exchange(session, request, request, prompts, TextWriter).respond(http)

    @app.post("/inference/v1/generate")
    async def generate(http: fastapi.Request) -> Response:
        session, request = await read(http, GenerateRequest)
        prompt = session.text_prompt(request.token_ids)
        return await Exchange(session, request, request.sampling_params, [prompt], TokenWriter).respond(http)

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


def _validated(body: bytearray, kind: type[Body]) -> Body:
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
