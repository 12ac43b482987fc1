"""Turn dplib's settings and figures, whatever a user has named them, into what MLflow takes."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

LONGEST_KEY, LONGEST_PARAM, LONGEST_TAG = 250, 6000, 8000

_REFUSED = re.compile(r"[^/\w.\- :]")


def key_of(name: str) -> str:
    """The name itself where MLflow takes it. Any other ends in a hash, so no two become one."""
    # MLflow's rules come from a time when keys were paths.
    is_path = posixpath.normpath(name) == name != "." and not name.startswith(("..", "/"))
    if is_path and len(name) <= LONGEST_KEY and not _REFUSED.search(name):
        return name
    return _hashed(name, of=name)


def texts(settings: Mapping[str, Any], longest: int) -> dict[str, str]:
    """Nested settings as params or tags, with dots between the levels. None is left out."""
    found: dict[str, str] = {}
    for path, value in _leaves(settings):
        if (key := key_of(name := ".".join(path))) in found:  # a name may have a dot of its own
            key = _hashed(name, of=path)
        found[key] = str(value).replace("\0", " ")[:longest]  # PostgreSQL stores no NUL
    return found


def _hashed(name: str, of: object) -> str:
    suffix = f" {sha256(ascii(of).encode()).hexdigest()[:8]}"
    parts = (part.strip(".") for part in _REFUSED.sub("_", name).split("/"))
    return ("/".join(filter(None, parts)) or "_")[: LONGEST_KEY - len(suffix)] + suffix


def _leaves(settings: Mapping[str, Any], *above: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _leaves(value, *above, str(key))
        elif value is not None:
            yield (*above, str(key)), value
