"""Make imports quicker in dplib's own commands and stages, whose time is mostly imports."""

import builtins
import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import Any

# For each package, what it imports at once and seldom uses. Each is loaded on its first use, so an
# entry that a later version of the package outdates costs time and nothing else.
_SELDOM_USED = {
    "dplib": {"scipy.signal:convolve"},  # in Opacus's accountant, for unlike mechanisms
    "numpy": {"numpy.f2py", "numpy.testing"},  # which SciPy loads by `from numpy import *`
    "scipy": {
        "scipy.interpolate:BSpline",
        "scipy.interpolate:make_interp_spline",
        "scipy.ndimage",
        "scipy.ndimage:convolve1d",
        "scipy.stats:scoreatpercentile",
    },
    "sklearn": {
        "pandas",
        "scipy.interpolate",
        "scipy.interpolate:BSpline",
        "scipy.stats",
        "scipy.stats:chi2",
        "scipy.stats:gmean",
        "scipy.stats:rankdata",
    },
}

_python_import = builtins.__import__


def speed_up_imports() -> None:
    """From now on, put off the imports that are seldom used, and collect no garbage in any."""
    builtins.__import__ = _import


@contextmanager
def hiding(module: str) -> Iterator[None]:
    """Have a module seem not to be installed, unless it is loaded already."""

    class Refusal:
        def find_spec(self, name: str, *_: Any, **__: Any) -> None:
            if name == module:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    sys.meta_path.insert(0, refusal := Refusal())
    try:
        yield
    finally:
        sys.meta_path.remove(refusal)


class _Deferred:
    """Stands for `module` or `module:name`, which is imported when it is first used."""

    def __init__(self, name: str, **known: Any) -> None:
        vars(self).update(known, _name=name)

    def __getattr__(self, name: str) -> Any:
        return getattr(_resolve(self._name), name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return _resolve(self._name)(*arguments, **keywords)


@cache
def _resolve(name: str) -> Any:
    return resolve_name(name if ":" in name else f"{name}:")


def _import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    importer = str(globals.get("__name__")) if isinstance(globals, dict) and not level else ""
    seldom_used = _SELDOM_USED.get(importer.partition(".")[0])
    if seldom_used and (deferred := _defer(name, fromlist, seldom_used)) is not None:
        return deferred
    if level or name in sys.modules or not gc.isenabled():
        return _python_import(name, globals, locals, fromlist or (), level)
    return _load(name, fromlist or ())


def _defer(module: str, names: Sequence[str] | None, seldom_used: set[str]) -> _Deferred | None:
    """What an import statement takes its names from, or None if none of them can wait."""

    def can_wait(entry: str) -> bool:
        return entry in seldom_used and entry.partition(":")[0] not in sys.modules

    if not names:  # `import a.b` gives a, and the statement may then take b from it
        if not can_wait(module):
            return None
        package, _, child = module.partition(".")
        return _Deferred(package, **{child: _Deferred(module)} if child else {})
    entries = ((name, f"{module}{joint}{name}") for name in names for joint in ".:")
    later = {name: _Deferred(entry) for name, entry in entries if can_wait(entry)}
    if not later:
        return None
    if rest := [name for name in names if name not in later]:
        _load(module, rest)
    return _Deferred(module, **later)


def _load(name: str, fromlist: Sequence[str] = ()) -> Any:
    """Import with the garbage collector paused, since nearly all that an import makes is kept."""
    was_enabled, young = gc.isenabled(), gc.get_count()[0]
    gc.disable()
    try:
        return _python_import(name, None, None, fromlist)
    finally:
        if was_enabled:
            if gc.get_count()[0] - young > 1000:
                gc.freeze()  # These two make every object old, without looking at any.
                gc.unfreeze()
            gc.enable()
