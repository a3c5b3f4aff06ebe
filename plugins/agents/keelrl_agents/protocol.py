"""The bodies of requests, with the fields of OpenAI and of vLLM, and the errors that answer them."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator

MAX_BODY_BYTES = 16 << 20
MAX_CHOICES = 128

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(min_length=1, fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Count = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]

# What the sampler cannot do, with the values that ask for none of it.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "functions": ([],),
    "logit_bias": ({},),
    "min_p": (0,),
    "presence_penalty": (0,),
    "prompt_logprobs": (),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("auto", "none"),
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "authentication_error" if status == 401 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Body(BaseModel):
    # Clients send fields for other servers, such as `user` or `cache_salt`, that change no result.
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class Sampling(_Body):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] | None = None
    stop_token_ids: Annotated[list[TokenId], Field(max_length=256)] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: TopLogprobs | None = None
    """How many alternatives go with each token's logprob. None asks for no logprobs."""

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def unsupported(self) -> list[str]:
        given = self.model_extra or {}
        return [name for name, neutral in _UNSUPPORTED.items() if given.get(name) not in (None, *neutral)]


class StreamOptions(_Body):
    include_usage: bool | None = None


class Request(_Body):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class ChatRequest(Request, Sampling):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        """They stay dicts, since a template writes their keys in the order given."""
        for tool in tools or ():
            if not isinstance(tool.get("function"), dict) or not isinstance(tool["function"].get("name"), str):
                raise ValueError("each must have a `function` with a `name`")
        return tools or None

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs or (0 if self.logprobs else None)

    @property
    def callable_tools(self) -> list[dict[str, Any]] | None:
        return None if (self.model_extra or {}).get("tool_choice") == "none" else self.tools


class CompletionRequest(Request, Sampling):
    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(min_length=1, max_length=MAX_CHOICES)]
    max_tokens: Count | None = 16

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt


class GenerateRequest(Request):
    token_ids: TokenIds
    sampling_params: Sampling = Sampling()

    @property
    def prompts(self) -> list[Any]:
        return [self.token_ids]


AnyRequest = ChatRequest | CompletionRequest | GenerateRequest
