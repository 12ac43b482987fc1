"""Lay a public corpus out as NAME/train, NAME/dev and NAME/test, whatever its origin."""

import json
import shutil
import tempfile
import zipfile
from collections import Counter
from functools import partial
from hashlib import file_digest
from pathlib import Path, PurePath

from dplib.data.io.columns import Wanted
from dplib.data.io.files import READ_ERRORS, open_sources
from dplib.data.io.formats import read_rows
from dplib.data.io.transfer import copy_into, find_packed, write_whole
from dplib.data.public.corpora import CORPORA, Part
from dplib.data.public.download import download
from dplib.errors import InputError

# GLUE's names for MNLI's columns, and those of its other editions, which the recipes use.
_MNLI_COLUMNS = {"sentence1": "premise", "sentence2": "hypothesis", "gold_label": "label"}


def fetch_corpus(name: str, data_dir: Path, data_from: Path | None) -> str | None:
    """Fill each side's folder that has no file yet; return a note if one holds only a slice."""
    notes = []
    with tempfile.TemporaryDirectory() as scratch:
        for side, part in CORPORA[name].items():
            folder = data_dir / name / side
            if not any(folder.glob("[!.]*")):
                remedy = (
                    f"Get {part.name} from {part.url}, put it unpacked in FOLDER/{name}, and pass "
                    "--data-from FOLDER."
                )
                if data_from is None:
                    source = _download_part(part, Path(scratch), remedy)
                else:
                    source = _find_part(part, name, data_from, remedy)
                if name == "mnli" and source.name.startswith(part.name):
                    target = folder / PurePath(part.name).with_suffix(".jsonl")
                    write_whole(target, partial(_rewrite_mnli, source))
                else:
                    copy_into(source, folder)
            if part.stand_in and part.stand_in_note and find_packed(part.stand_in, folder):
                notes.append(part.stand_in_note)
    return " ".join(notes) or None


def _find_part(part: Part, corpus: str, data_from: Path, remedy: str) -> Path:
    for name in filter(None, (part.name, part.stand_in)):
        if source := find_packed(name, data_from / corpus, data_from):
            return source
    raise InputError(f"{data_from}: has no {corpus}/{part.name}. {remedy}")


def _download_part(part: Part, scratch: Path, remedy: str) -> Path:
    if part.url.endswith(".7z"):
        raise InputError(f"This corpus comes as a 7z archive, which is not unpacked here. {remedy}")
    downloaded, file = scratch / PurePath(part.url).name, scratch / part.name
    if not downloaded.exists():
        download(part.url, None, downloaded, remedy)
    if downloaded != file and not _extract(downloaded, file):
        raise InputError(f"{part.url}: is not a zip archive that holds {part.name}. {remedy}")
    with file.open("rb") as content:
        if part.sha256 and file_digest(content, "sha256").hexdigest() != part.sha256:
            raise InputError(f"{part.url}: {part.name}'s checksum is not the known one. {remedy}")
    return file


def _extract(archive: Path, file: Path) -> bool:
    try:
        with zipfile.ZipFile(archive) as packed:
            members = [name for name in packed.namelist() if PurePath(name).name == file.name]
            if members:
                # GLUE keeps its sources further down, in a folder called `original`.
                with packed.open(min(members, key=len)) as member, file.open("wb") as unpacked:
                    shutil.copyfileobj(member, unpacked)
            return bool(members)
    except READ_ERRORS:
        return False


def _rewrite_mnli(glue: Path, target: Path) -> None:
    wanted = Wanted(tuple(("input", column) for column in _MNLI_COLUMNS))
    with target.open("w", encoding="utf-8") as lines:
        for source in open_sources(glue):
            for _, cells in read_rows(source, wanted, False, Counter()).numbered:
                print(json.dumps(dict(zip(_MNLI_COLUMNS.values(), cells, strict=True))), file=lines)
