"""Bring the common spellings of a conversation to one: OpenAI's, with text as strings and arguments as mappings."""

import json
import re
from collections.abc import Mapping
from typing import Any

from keelrl import DataError

Message = Mapping[str, Any]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_MEDIA_FILE = re.compile(r"^data:|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)$", re.IGNORECASE)


class Arguments(dict[str, Any]):
    """Arguments that came as JSON text. A template that takes only text gets that text."""

    text: str


def as_messages(value: Any, role: str) -> list[Message]:
    """Return checked chat messages. A string becomes one message from `role`."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    given = [value] if isinstance(value, Mapping) else value
    if not (isinstance(given, list | tuple) and given and all(map(_is_message, given))):
        raise DataError(f"expected a string, or a list of messages with `role` and `content`, not {value!r:.80}")
    return [_message(message) for message in given]


def from_json(value: Any, what: str) -> Any:
    """Parse a value that a table had to store as text."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise DataError(f"{what} is text, but not JSON: {error}") from None


def require_no_media(holder: Mapping[str, Any]) -> None:
    """Refuse a row or a message with a picture. A column `image` that names a container is none."""
    for key in _MEDIA_KEYS:
        for value in holder[key] if isinstance(holder.get(key), list) else [holder.get(key)]:
            if _MEDIA_FILE.search(value) if isinstance(value, str) else not isinstance(value, int | float | None):
                raise DataError(f"`{key}` holds an image or other media, and keelrl trains on text alone")


def split_reasoning(content: str) -> tuple[str, str]:
    """Divide a reply after its `</think>`, as templates do. Without one, it is all text."""
    reasoning, end, text = content.partition("</think>")
    return (reasoning + end, text) if end else ("", content)


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    has_content = any(key in value for key in ("content", "tool_calls", "function_call", *_REASONING_KEYS))
    return ("role" in value and has_content) or ("from" in value and "value" in value)


def _message(given: Message) -> Message:
    # Parquet gives every message every key, and templates test for a key's presence.
    message = {key: item for key, item in given.items() if item is not None}
    if "role" not in message:
        message |= {"role": message.pop("from", None), "content": message.pop("value", "")}
        message["role"] = _SHAREGPT_ROLES.get(message["role"], message["role"])
        if message["role"] == "function_call":
            message |= {"role": "assistant", "content": "", "tool_calls": message["content"]}
    if not isinstance(message["role"], str):
        raise DataError(f"a message's role must be text, not {message['role']!r:.80}")
    message["role"] = _SHAREGPT_ROLES.get(message["role"].lower(), message["role"].lower())
    if message.get("weight", 1) not in (0, 1):
        raise DataError(f"a message's weight must be 0 or 1, not {message['weight']!r:.80}")
    require_no_media(message)
    reasonings = [message.pop(key) for key in _REASONING_KEYS if key in message]
    message["content"], thoughts = _content(message.get("content", ""), message["role"])
    if reasonings or thoughts:
        message["reasoning_content"] = _content(next(filter(None, reasonings), thoughts), "")[0]
    if calls := from_json(message.pop("tool_calls", None) or message.pop("function_call", None), "`tool_calls`"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list | tuple) else [calls])]
    return message


def _content(content: Any, role: str) -> tuple[Any, str]:
    """Return the text of a message, and the reasoning among its parts. A tool's result may stay data."""
    if isinstance(content, str | int | float):
        return str(content), ""
    is_list = isinstance(content, list | tuple)
    if role == "tool" and not (is_list and content and all(map(_is_part, content))):
        return content if isinstance(content, Mapping) else json.dumps(content, ensure_ascii=False, default=str), ""
    text, reasoning = [], []
    for part in content if is_list else [content]:
        kind = part.get("type", "text" if "text" in part else None) if isinstance(part, Mapping) else None
        if isinstance(part, str):
            text.append(part)
        elif kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            text.append(part["text"])
        elif kind in ("thinking", "reasoning") and (kind in part or "text" in part):
            reasoning.append(_content(part.get(kind) or part.get("text") or "", "")[0])
        else:
            raise DataError(f"a message has a part that is not text, and keelrl trains on text alone: {part!r:.60}")
    return "".join(text), "".join(reasoning)


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("type") in (*_TEXT_PARTS, *_MEDIA_KEYS, "input_image")


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise DataError(f"a tool call needs a function's `name` and `arguments`, not {call!r:.80}")
    outside = {key: item for key, item in call.items() if item is not None and (function is not call or key == "id")}
    arguments = _arguments(function.get("arguments", function.get("parameters")))
    return {"type": "function", **outside, "function": {"name": function["name"], "arguments": arguments}}


def _arguments(given: Any) -> Any:
    if not isinstance(given, str):
        return {} if given is None else given
    try:
        parsed = json.loads(given.strip() or "{}")
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        return given  # A model may have written it. Some templates can show it as it is.
    arguments = Arguments(parsed)
    arguments.text = given
    return arguments
