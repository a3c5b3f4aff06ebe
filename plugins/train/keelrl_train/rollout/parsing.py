"""Read reasoning and tool calls out of a reply, in the model's own format."""

import ast
import json
import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import attrs
from transformers.utils.chat_parsing import ResponseParser

from keelrl_train.data.rendering import Renderer
from keelrl_train.rollout.response_formats import HERMES, format_of

LOGGER = logging.getLogger("keelrl.train")

Schemas = Sequence[Mapping[str, Any]]

_UNREADABLE = (ValueError, LookupError, TypeError, SyntaxError, RecursionError, MemoryError)
_PROMPT_TAIL = 32  # Tokens. A template opens a reply with fewer.


@attrs.frozen
class ToolCall:
    name: str
    arguments: dict[str, Any]
    problem: str | None = None
    """Why this could not be read as a call."""


@attrs.frozen
class Reply:
    """One turn of the model."""

    content: str
    reasoning: str = ""
    calls: list[ToolCall] = attrs.field(factory=list)

    def message(self, call_ids: Sequence[str]) -> dict[str, Any]:
        """Return it as a chat template takes it, with each call's arguments as a mapping."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for id_, call in zip(call_ids, self.calls, strict=True)
            ]
        return message


class ReplyParser:
    """Parses by the tokenizer's `response_template`, or else by ours for the family of its chat template."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._own = getattr(renderer.tokenizer, "response_template", None)
        known = self._own or format_of(str(renderer.tokenizer.chat_template))
        self._template, self._is_known = known or HERMES, bool(known)

    def parse(self, prompt: Sequence[int], text: str, tools: Schemas | None = None) -> Reply:
        """Never fails: what cannot be read comes back as a call with a `problem`. Without `tools`, calls stay text."""
        if tools and not self._is_known:
            _warn_of_unknown_format(str(self._renderer.tokenizer.chat_template))
        try:
            parser = self.stream(prompt, tools)
            parser.feed(text)
            fields = parser.finalize()[0]
        except _UNREADABLE as error:
            return Reply(text, calls=[_malformed(str(error))])
        calls = [call for written in fields.get("tool_calls") or () for call in _calls(written)]
        reasoning = fields.get("reasoning_content") or fields.get("thinking") or ""
        content = fields.get("content") or ""
        return Reply(content.strip() if calls or reasoning else content, reasoning, calls)

    def stream(self, prompt: Sequence[int], tools: Schemas | None = None) -> Any:
        """Return transformers' streaming parser, which has seen how the prompt opened the reply."""
        opening = self._renderer.decode(prompt[-_PROMPT_TAIL:], keep_special=True)
        if not self._own:
            mark = self._template["fields"]["reasoning_content"]["open"]
            opening = mark if opening.rstrip().endswith(mark) else ""
        template = self._template
        if not tools:
            template = template | {
                "fields": {name: each for name, each in template["fields"].items() if name != "tool_calls"}
            }
        return ResponseParser(template, prefix=opening, tools=list(tools or ()))


@cache
def _warn_of_unknown_format(_chat_template: str) -> None:
    LOGGER.warning(
        "The chat template has no known format for tool calls, so they are read as <tool_call>JSON</tool_call>. "
        "Set policy.chat_template to one with tools, or give the tokenizer a response_template."
    )


def _calls(written: Any) -> list[ToolCall]:
    if isinstance(written, list):
        return [call for item in written for call in _calls(item)]
    if isinstance(written, str):
        return _python_calls(written)
    function = written.get("function", written) if isinstance(written, dict) else written
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        return [_malformed(f"it must be in the format that was given, and name a tool: {function!r:.200}")]
    name, arguments = function["name"].strip(), function.get("arguments", function.get("parameters"))
    try:
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except _UNREADABLE as error:
        return [_malformed(f"its arguments are not JSON: {error}", name)]
    if not isinstance(arguments, dict | None):
        return [_malformed(f"its arguments must be an object, not {arguments!r:.200}", name)]
    return [ToolCall(name, arguments or {})]


def _python_calls(text: str) -> list[ToolCall]:
    """Read `f(a=1)` on each line, or `[f(a=1), g()]`. Arguments are literals, so nothing is evaluated."""
    try:
        nodes: list[Any] = []
        for line in ast.parse(text.strip()).body:
            nodes += line.value.elts if isinstance(line.value, ast.List) else [line.value]  # type: ignore[attr-defined]
        if not nodes or any(node.args or not all(given.arg for given in node.keywords) for node in nodes):
            raise ValueError("each argument needs its name")
        return [ToolCall(node.func.id, {given.arg: _literal(given.value) for given in node.keywords}) for node in nodes]
    except (*_UNREADABLE, AttributeError):
        return [_malformed(f"it must be in the format that was given, with named arguments: {text!r:.200}")]


def _literal(node: ast.expr) -> Any:
    """Read a value as Python or as JSON writes it, since templates use either for nested ones."""
    return json.loads(json.dumps(ast.literal_eval(_JsonNames().visit(node))))


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


def _malformed(problem: str, name: str = "unknown") -> ToolCall:
    return ToolCall(name, {}, problem)
