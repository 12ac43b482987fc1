"""Call the factory that `workload: package.module:factory` names, once the user has named it."""

import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any

from torch import nn

from dplib.errors import InputError
from dplib.own_code import Code, changed_modules
from dplib.startup import cancel_quick_exit


def call_factory(name: str, shape: object, options: dict[str, Any]) -> nn.Module:
    """Call `factory(shape, **options)`, looking for its module in the current folder first."""
    cancel_quick_exit()
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"the workload {name} cannot be imported: {error}. Put its module in the "
            "workspace, or install it"
        ) from None
    try:
        inspect.signature(factory).bind(shape, **options)
    except TypeError as error:
        raise InputError(
            f"{name} should take a dplib.{type(shape).__name__}, then the keys of `options`: "
            f"{error}"
        ) from None
    module = factory(shape, **options)
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} should return a torch.nn.Module")
    return module


def trusted_factory(trained: str, code: Code | None, named: str | None) -> str:
    """The factory that the user has `named`, if it is the code that a release was `trained` with.

    A release with no hashes goes with any code that is named.
    """
    if named is None:
        raise InputError(
            f"this release needs its maker's code, {trained}, and a release never "
            f"runs code by itself; if you trust that code, add --workload {trained}"
        )
    if code and named != trained:
        raise InputError(f"this release was trained with other code; give --workload {trained}")
    if changed := changed_modules(code or {}):
        raise InputError(
            f"this release was trained with other code: {', '.join(changed)} has been edited or is "
            "missing here. Restore the code whose SHA-256 is under `code` in its config.json; or, "
            "in its workspace, pay for a new model with `dplib retrain NAME` and `dvc repro`"
        )
    return named
