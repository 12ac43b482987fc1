"""The libraries for language models, which are an extra of the distribution."""

from importlib.util import find_spec
from typing import Any

from dplib.errors import InputError
from dplib.hub import REMEDY, import_transformers

_EXTRA = ("transformers", "peft", "sacrebleu", "rouge_score")


def missing_libraries() -> list[str]:
    """Those of the extra that are not installed."""
    return [name for name in _EXTRA if not find_spec(name)]


def require_libraries() -> Any:
    """transformers. Refuse now, and not after a training, if any of the extra is missing."""
    if missing := missing_libraries():
        raise InputError(f"text needs {', '.join(missing)}; {REMEDY}")
    return import_transformers()
