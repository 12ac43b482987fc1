"""Present a chat, which is a list of turns, as the columns `dialogue` and `reply`."""

import json
from typing import Any

from dplib.data.io.table import ColumnSpec
from dplib.errors import InputError
from dplib.params.fields import fold

_COLUMNS = {"dialogue", "reply"}
_KEYS = ("messages", "conversations", "conversation")
_ROLES = dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant") | {"human": "user"}


def wants_chats(spec: ColumnSpec) -> bool:
    """A data set that names other columns reads its records as they are written."""
    return not spec.columns or not _COLUMNS.isdisjoint(map(fold, spec.names))


def flatten_chat(record: dict[str, Any], place: str, spec: ColumnSpec) -> dict[str, Any]:
    """A chat stays one record, so that all its turns are protected together."""
    key = next((each for each in _KEYS if _is_chat(record.get(each))), None)
    if key is None or not _COLUMNS.isdisjoint(record):
        return record
    turns = [_turn(each, place) for each in record[key]]
    rest = {name: cell for name, cell in record.items() if name != key}
    if isinstance(system := rest.get("system"), str) and "system" not in map(fold, spec.names):
        del rest["system"]
        turns = [("system", system), *turns]
    turns = [(role, text) for role, text in turns if text]
    replies = [at for at, (role, _) in enumerate(turns) if role == "assistant"]
    # Without a target, a last turn that is not the assistant's is the one to be answered.
    has_reply = replies and ("target" in spec.keys or replies[-1] == len(turns) - 1)
    before, reply = (turns[: replies[-1]], turns[replies[-1]][1]) if has_reply else (turns, None)
    is_lone = [role for role, _ in before] == ["user"]
    dialogue = "\n".join(text if is_lone else f"{role}: {text}" for role, text in before)
    return rest | {"dialogue": dialogue, "reply": reply}


def _is_chat(cell: Any) -> bool:
    is_list = isinstance(cell, list) and bool(cell)
    return is_list and isinstance(cell[0], dict) and ("role" in cell[0] or "from" in cell[0])


def _turn(turn: Any, place: str) -> tuple[str, str]:
    if isinstance(turn, dict) and isinstance(role := turn.get("role", turn.get("from")), str):
        content = turn.get("content", turn.get("value", turn.get("text"))) or []
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if calls := turn.get("tool_calls") or turn.get("function_call"):
            texts.append(json.dumps(calls, ensure_ascii=False))
        if all(isinstance(text, str) for text in texts):
            return _ROLES.get(role.lower(), role.lower()), "\n".join(map(str, texts)).strip()
    raise InputError(
        f"{place}: a turn of the chat lacks its role, or holds something other than text. Give "
        "each turn `role` and `content`, or `from` and `value`."
    )
