"""Plain functions as tools: their schemas, and what a call of one returns to the model."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from transformers.utils import get_json_schema

from keelrl import ConfigError, DataError, KeelError
from keelrl_train.rollout.calls import Caller
from keelrl_train.rollout.parsing import ToolCall
from keelrl_train.user_code import name_of

Tool = Callable[..., Any]

_NOT_TOOLS = ("reset", "get_reward")


class Toolbox:
    def __init__(self, functions: Sequence[Tool]) -> None:
        self.schemas = [_schema(function) for function in functions]
        names = [schema["function"]["name"] for schema in self.schemas]
        self.functions = dict(zip(names, functions, strict=True))
        if len(self.functions) < len(names):
            raise ConfigError(f"tools: each needs a name of its own, but they are {', '.join(names)}.")

    async def run(self, wanted: ToolCall, call: Caller) -> tuple[str, bool]:
        """Return what the model is to read, and whether it is an error. Only a named tool is ever called."""
        if wanted.problem:
            return f"Error: malformed tool call: {wanted.problem}", True
        if wanted.name not in self.functions:
            return f"Error: unknown tool {wanted.name!r:.80}. The tools are: {', '.join(self.functions)}.", True
        try:
            result = await call(f"The tool {wanted.name}", self.functions[wanted.name], **wanted.arguments)
        except DataError as error:
            # Where it was raised is for the user, and no business of the model.
            cause = error.__cause__ if not isinstance(error.__cause__, KeelError) else None
            return f"Error: {type(cause).__name__}: {cause}" if cause else f"Error: {error}", True
        return str(result), False


def methods_of(instance: Any) -> list[Tool]:
    """Return the tools of an environment in TRL's style: its public methods."""
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
    return [getattr(instance, name) for name in names if not name.startswith("_") and name not in _NOT_TOOLS]


def _schema(function: Tool) -> dict[str, Any]:
    try:
        schema: dict[str, Any] = get_json_schema(function)
    except Exception as error:
        needs = "A tool needs type hints, and a docstring that describes each argument under `Args:`."
        raise ConfigError(f"tools: {name_of(function)} has no schema. {needs} {error}") from error
    return schema
