"""Tie a training to the code of the user's own that it was made with."""

from collections.abc import Mapping
from typing import Any

from dplib.errors import InputError
from dplib.own_code import changed_modules


def check_code(name: str, run: Mapping[str, Any]) -> None:
    """Refuse a training whose code has changed. One with no hashes goes with any code."""
    if changed := changed_modules(run.get("code") or {}):
        commit = f" (git's HEAD was {run['git_commit'][:10]})" if run.get("git_commit") else ""
        raise InputError(
            f"the code of {name} has been edited or removed since it was trained: "
            f"{', '.join(changed)}. The model is kept, and nothing was charged. Restore that "
            f"code{commit}; or, to pay for a new model, run `dplib retrain {name}`"
        )
