"""Chats as people store them, in the form that a tokenizer's chat template takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bf16conv.support.errors import Error

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None


def is_chat(cell: object) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else None
    return isinstance(first, dict) and ("role" in first or first.keys() >= {"from", "value"})


def chat_in(row: Mapping[str, Any], column: str, longest: int) -> Chat:
    """Leaves out a reply at the end, since that is what the model is to write."""
    messages = [_message(each, longest) for each in row[column]]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise Error(f"the chat in {column!r} has no message to reply to")
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": row["system"]}, longest))
    if not isinstance(tools := row.get("tools") or None, list | None):
        raise Error("the chat's 'tools' must be a list")
    return Chat(messages, tools)


def _message(given: Any, longest: int) -> dict[str, Any]:
    if not is_chat([given]) or not isinstance(role := given.get("role", given.get("from")), str):
        raise Error("each message of a chat must be an object with a 'role' and a 'content'")
    content = given.get("content", given.get("value")) or ("" if given.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and given.get("content") != "":
        raise Error(f"the 'content' of a message from {role[:40]!r} is missing, or is more than text")
    return {**given, "role": _ROLES.get(role, role), "content": (content or "")[-longest:]}
