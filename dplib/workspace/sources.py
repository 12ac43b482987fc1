"""Watch what DVC cannot: data behind a link or outside data/, the user's code, and the date."""

import glob
import os
from collections.abc import Iterable, Iterator
from hashlib import file_digest, sha256
from pathlib import Path

from dplib.errors import InputError
from dplib.files import json_bytes, write_file
from dplib.params.datasets import BaseDataset
from dplib.params.loading import Params
from dplib.startup import shareable_files
from dplib.workspace.paths import DATA

WATCHED = Path(".watched.yaml")
OWN_CODE = "_own_code"  # listed among the data sets, whose names cannot start with `_`
TO_PREDICT = "_predict"  # likewise, for the files that experiments name in `predict`
CALENDAR = "_calendar"

_HEADER = "# What DVC cannot watch by itself. The `plan` stage writes this.\n"


def is_unwatched(dataset: BaseDataset) -> bool:
    """Whether a data set's files could change without DVC seeing a change in data/."""
    return any(map(_escapes, dataset.paths))


def _escapes(path: str) -> bool:
    given = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (which keeps links)
    is_inside = given.is_relative_to(Path.cwd() / DATA) and given.resolve() == given
    # A pattern would match a link to a folder that is made later.
    return not is_inside or (not given.exists() and glob.has_magic(path))


def signature(dataset: BaseDataset) -> str:
    """Hash the sizes and times of a data set's files, without reading them."""
    return _signature(dataset.paths, dataset.sibling_files)


def signatures_to_predict(params: Params) -> list[str]:
    """Hash the sizes and times of the files that each experiment names in `predict`."""
    return [
        _signature(
            (path for entry in each.predict for path in entry.paths),
            params.dataset(each.dataset).sibling_files,
        )
        for each in params.experiments.values()
    ]


def _signature(paths: Iterable[str], siblings: str | None) -> str:
    files = sorted({file for path in paths for file in _files(path, siblings)})
    found = ((str(file), file.stat()) for file in files if file.exists())
    states = [(name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in found]
    return sha256(json_bytes(states)).hexdigest()


def content_digest(path: str, siblings: str | None = None) -> str:
    """Hash the names and the contents of a file, a folder or a glob, whatever their times."""
    states = []
    for file in sorted(filter(os.path.isfile, set(_files(path, siblings)))):
        try:
            with file.open("rb") as content:
                states.append((str(file), file_digest(content, "sha256").hexdigest()))
        except OSError:  # whoever reads the file reports this
            states.append((str(file), "unreadable"))
    return sha256(json_bytes(states)).hexdigest()


def check_links(params: Params) -> None:
    """Refuse symbolic links that would make a run read outdated or incomplete data."""
    for link in DATA.rglob("*"):
        # With `cache.type symlink`, DVC makes links of its own.
        if link.is_symlink() and not link.is_dir() and "files/md5/" not in str(link.readlink()):
            raise InputError(
                f"{link} is a link to a file. DVC would replace it with a copy, which then goes "
                f"out of date. Remove the link, and name {link.resolve()} in params.yaml"
            )
    for name, dataset in params.datasets.items():
        folders = (Path(path).expanduser() for path in dataset.paths)
        for link in (each for folder in folders if folder.is_dir() for each in folder.rglob("*")):
            if link.is_symlink() and link.is_dir():
                raise InputError(
                    f"{link} is a link to a folder, within a folder of {name}, so its files would "
                    f"be left out. Name both with a pattern, like {link.parent}/*, or remove it"
                )


def check_side_files(params: Params) -> None:
    """Refuse a file of covariates, which is read without noise, that a private data set reads."""
    sides = [path for each in params.datasets.values() for path in each.side_paths]
    for name, dataset in params.datasets.items():
        if not sides or dataset.public:
            continue
        own = {*dataset.paths} - {dataset.public_path, *dataset.side_paths}
        private = {file.resolve() for path in own for file in _files(path, None)}
        for path in sides:
            if private.intersection(file.resolve() for file in _files(path, None)):
                raise InputError(
                    f"{path} is in `covariates`, which are public, and is also read as the private "
                    f"data set {name}. Keep weather and holidays in files of their own, outside "
                    "that data set's `path`"
                )


def list_watched(params: Params) -> None:
    """List in .watched.yaml the data sets and code that need a `watch` stage.

    The user's modules are watched too. They cannot be DVC dependencies, since a missing one stops
    every run, or outputs, since some DVC commands delete outputs.
    """
    names = [name for name, dataset in params.datasets.items() if is_unwatched(dataset)]
    entries = (entry for each in params.experiments.values() for entry in each.predict)
    if any(_escapes(path) for entry in entries for path in entry.paths):
        names.append(TO_PREDICT)
    has_code = any(":" in each.workload for each in params.experiments.values())
    write_watched(names + [OWN_CODE] * has_code + [CALENDAR] * follows_calendar(params))


def follows_calendar(params: Params) -> bool:
    """Whether a training can fall due on a day on which no file has changed."""
    pairs = ((each, params.datasets[each.dataset]) for each in params.experiments.values())
    return any(not data.public and each.retraining(data) != "never" for each, data in pairs)


def write_watched(names: list[str]) -> None:
    """Give each name a `watch` stage, from DVC's next run on."""
    content = f"{_HEADER}watched: {names!r}\n".encode()
    if not WATCHED.is_file() or WATCHED.read_bytes() != content:
        with shareable_files():
            write_file(WATCHED, content)


def _files(path: str, siblings: str | None) -> Iterator[Path]:
    given = Path(path).expanduser()
    # A path may go on inside an archive. Unlike Path, os.path raises no error at a closed folder.
    if file := next(filter(os.path.isfile, (given, *given.parents)), None):
        yield from file.parent.glob(siblings) if siblings else ()
        yield file
        return
    pattern = glob.escape(str(given)) if os.path.isdir(given) else str(given)  # noqa: PTH112
    for match in map(Path, glob.glob(pattern, recursive=True)):  # noqa: PTH207 (it may be absolute)
        yield from match.rglob("*") if match.is_dir() else [match]
