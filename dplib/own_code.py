"""The modules behind `workload: package.module:factory`, found and hashed without running any."""

import ast
import importlib
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from pathlib import Path

Code = dict[str, str]  # the SHA-256 of each module, by its name

_OURS = ("dplib", "tasks", "flows")  # which lie in the workspace too, or point there
_INSTALLED = {"site-packages", "dist-packages"}


def code_of(workload: str) -> Code:
    """The factory's module, and those of the user's own that it imports. Empty for dplib's own."""
    if ":" not in workload:
        return {}
    importlib.invalidate_caches()
    entry = workload.partition(":")[0]
    places = [Path.cwd(), *_folders_around(entry)]
    code: Code = {}
    waiting, seen = [*_with_packages(entry)], set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        is_own = _top(name) == _top(entry) or _lies_in(places, _top(name))
        if is_own and (spec := _find(name)) and (source := _source(spec)) is not None:
            code[name] = sha256(source).hexdigest()
            waiting += [each for full in _imports(source, spec) for each in _with_packages(full)]
    return dict(sorted(code.items()))


def changed_modules(code: Mapping[str, str]) -> list[str]:
    """Those that are missing, or that an import would now find with another hash."""
    importlib.invalidate_caches()
    sources = {name: _source(spec) if (spec := _find(name)) else None for name in code}
    return [n for n, now in sources.items() if now is None or sha256(now).hexdigest() != code[n]]


def _find(name: str) -> ModuleSpec | None:
    """As `importlib.util.find_spec`, which would run the packages above a module."""
    package = name.rpartition(".")[0]
    if package:
        folders = (above.submodule_search_locations or ()) if (above := _find(package)) else ()
        finders = filter(None, map(pkgutil.get_importer, folders))
        specs = [spec for finder in finders if (spec := finder.find_spec(name))]
        return next((spec for spec in specs if spec.loader), specs[0] if specs else None)
    sys.path.insert(0, here := str(Path.cwd()))
    try:
        spec = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
        if spec and spec.submodule_search_locations:  # which may follow sys.path
            spec.submodule_search_locations = [*spec.submodule_search_locations]
        return spec
    finally:
        sys.path.remove(here)


def _source(spec: ModuleSpec) -> bytes | None:
    if not (spec.has_location and (read := getattr(spec.loader, "get_data", None))):
        return None
    return read(spec.origin).replace(b"\r\n", b"\n")  # as git may check it out


def _imports(source: bytes, spec: ModuleSpec) -> Iterator[str]:
    """Every name that may be a module which it imports, in a function or a branch too."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # compiled, or else the import will say what is wrong
        return
    for node in ast.walk(tree):
        with suppress(ImportError):  # a relative import with no package around it
            match node:
                case ast.Import(names):
                    yield from (each.name for each in names)
                case ast.ImportFrom(module, names, level):
                    base = resolve_name("." * level + (module or ""), spec.parent)
                    for each in names:
                        yield from _within(base) if each.name == "*" else [f"{base}.{each.name}"]
                case ast.Call(function, [ast.Constant(str(name)), *_]) if ast.unparse(
                    function
                ).endswith(("import_module", "__import__")):
                    yield resolve_name(name, spec.parent)


def _within(module: str) -> list[str]:
    """What a star may import: a package's `__all__` can name any of its modules."""
    folders = spec.submodule_search_locations if (spec := _find(module)) else None
    return [module, *(each.name for each in pkgutil.iter_modules(folders or [], f"{module}."))]


def _with_packages(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: n + 1]) for n in range(len(parts))] if all(parts) else []


def _top(name: str) -> str:
    return name.partition(".")[0]


def _folders_around(module: str) -> list[Path]:
    """The folders of sys.path from which the module, or its package, would be imported."""
    if not (spec := _find(_top(module))):
        return []
    files = [spec.origin] if spec.has_location and spec.origin else []
    return [Path(path).absolute().parent for path in spec.submodule_search_locations or files]


def _lies_in(places: list[Path], top: str) -> bool:
    """Whether it is the user's own. An environment may lie in the workspace too."""
    if top in _OURS:
        return False
    standard = Path(ast.__file__).parent
    return any(
        any(map(folder.is_relative_to, places))
        and _INSTALLED.isdisjoint(folder.parts)
        and not folder.is_relative_to(standard)
        for folder in _folders_around(top)
    )
