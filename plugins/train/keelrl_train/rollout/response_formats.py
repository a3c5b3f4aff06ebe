"""How the common model families write reasoning and tool calls, as `response_template`s for transformers' parser."""

# ruff: noqa: RUF001 (the markers of DeepSeek have full-width bars)

from typing import Any

_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# Text that is no JSON stays text, so that one malformed call does not take the others with it.
_JSON = {"content": "json", "content_args": {"allow_non_json": True}}
_THINK = {"open": "<think>", "close": "</think>"}
_TAGGED = {"open": "<tool_call>", "close": "</tool_call>"}


def _template(calls: dict[str, Any], reasoning: dict[str, Any] = _THINK, **others: Any) -> dict[str, Any]:
    fields = {
        "reasoning_content": reasoning | {"repeats": True, "join": "\n"},
        "tool_calls": calls | {"repeats": True},
        "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
    }
    return {"start_anchor_pattern": r"\A", "fields": fields | others}


def _named(opening: str, closing: str, arguments: dict[str, Any] = _JSON) -> dict[str, Any]:
    return {"open_pattern": opening, "close_pattern": closing, "transform": _CALL, **arguments}


def _tags(pattern: str) -> dict[str, Any]:
    """Arguments as tags. Their text is cast to the types in the tool's schema."""
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


def _marks(*literals: str) -> dict[str, Any]:
    """Markers that stand around the calls, and belong to no field."""
    return {"open": list(literals), "close_pattern": ""}


HERMES = _template(_TAGGED | _JSON | {"transform": {"type": "function", "function": "{content}"}})
"""Qwen2.5, Qwen3, SmolLM3, Granite and most fine-tunes, and any template that none of the others matches."""

_QWEN_XML = _template(
    _named(
        r"<tool_call>\s*(?:<function=(?P<name>[^>\n]*)>|(?P<name>)(?=[^\s<]|</))",
        "</tool_call>",
        _tags(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    )
)
_GLM = _template(
    _named(
        r"<tool_call>\s*(?P<name>[^\s<]*)",
        "</tool_call>",
        _tags(r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    )
)
_MISTRAL = _template(
    _named(r"\[TOOL_CALLS\](?P<name>[^\[]*)(?:\[CALL_ID\]\w*)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
    {"open": "[THINK]", "close": "[/THINK]"},
)
_MISTRAL_LIST = _template({"open": "[TOOL_CALLS]", "close_pattern": r"(?=\[TOOL_CALLS\])", **_JSON})
_LLAMA = _template(
    {
        "open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)"\s*:)',
        "transform": {"type": "function", "function": "{content}"},
        **_JSON,
    }
)
_GEMMA = _template(
    _named(
        r"<\|tool_call>(?:call:)?(?P<name>[^{<]*)",
        r"<tool_call\|>",
        _JSON | {"content_args": {"allow_non_json": True, "unquoted_keys": True, "string_delims": [['<|"|>'] * 2]}},
    ),
    {"open": "<|channel>thought", "close": "<channel|>"},
    marks=_marks("<|tool_response>"),
)
_DEEPSEEK = _template(
    _named(
        r"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>(?P<name>[^\n{]*)\n```json|(?P<name>[^<]*)<｜tool▁sep｜>(?=\s*\{))",
        r"(?:```)?<｜tool▁call▁end｜>",
    ),
    marks=_marks("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
)
_DEEPSEEK_TAGS = _template(
    _named(
        r'<｜DSML｜ ?invoke name="(?P<name>[^"]*)">',
        r"</｜DSML｜ ?invoke>",
        _tags(r'<｜DSML｜ ?parameter name="(?P<key>[^"]*)"[^>]*>(?P<value>.*?)</｜DSML｜ ?parameter>'),
    ),
    marks={"open_pattern": r"</?｜DSML｜ ?\w*calls>", "close_pattern": ""},
)
_HARMONY = _template(
    _named(r"(?:<\|channel\|>\w+)? to=(?:functions\.)?(?P<name>[^\s<]+).*?<\|message\|>", r"<\|call\|>"),
    {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    marks=_marks("<|start|>assistant", "<|end|>", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
)
# Their calls are Python expressions, which `parsing` reads.
_LFM = _template({"open": "<|tool_call_start|>", "close": "<|tool_call_end|>"})
_OLMO = _template({"open": "<function_calls>", "close": "</function_calls>"})

_BY_MARKER = {
    "<function=": _QWEN_XML,
    "<arg_key>": _GLM,
    "[ARGS]": _MISTRAL,
    "[TOOL_CALLS]": _MISTRAL_LIST,
    "<|tool_call>": _GEMMA,
    "｜DSML｜": _DEEPSEEK_TAGS,
    "<｜tool▁call▁begin｜>": _DEEPSEEK,
    "<|channel|>": _HARMONY,
    "<|tool_call_start|>": _LFM,
    "<function_calls>": _OLMO,
    "<tool_call>": HERMES,
    "<|python_tag|>": _LLAMA,
    '"parameters": ': _LLAMA,
}


def format_of(chat_template: str) -> dict[str, Any] | None:
    """Return the response template of the first family whose marker a chat template writes."""
    return next((template for marker, template in _BY_MARKER.items() if marker in chat_template), None)
