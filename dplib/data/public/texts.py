"""Fetch the recipes' texts and tables, and lay each out as NAME/train, dev and test."""

import json
import shutil
import tempfile
import zipfile
from collections import Counter
from dataclasses import dataclass
from functools import partial
from hashlib import file_digest
from pathlib import Path, PurePath

from dplib.data.io.columns import ColumnSpec
from dplib.data.io.files import READ_ERRORS, copy_into, find_packed, write_whole
from dplib.data.io.reader import open_tables
from dplib.data.io.table import Dialect
from dplib.data.public.download import download
from dplib.errors import InputError

_E2E = "https://github.com/tuetschek/e2e-dataset/releases/download/v1.0.0/e2e-dataset.zip"
_DART = "https://raw.githubusercontent.com/Yale-LILY/dart/master/data/v1.1.1"
_GLUE = "https://dl.fbaipublicfiles.com/glue/data"
_ADULT = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult"
_SAMSUM = "https://arxiv.org/src/1911.12237v2/anc/corpus.7z"


@dataclass(frozen=True)
class CorpusFile:
    """One file of a corpus."""

    name: str
    url: str  # of the file, or of the archive that holds it
    sha256: str | None = None  # of the file itself, unpacked
    fallback: str | None = None  # another file that a local folder may have in its place
    fallback_note: str | None = None


def _dart(name: str, sha256: str) -> CorpusFile:
    return CorpusFile(name, f"{_DART}/{name}", sha256)


CORPORA: dict[str, dict[str, CorpusFile]] = {
    "e2e": {
        "train": CorpusFile(
            "trainset.csv", _E2E, "f27d48df45815288ab15619d47a79028c300fbb7f42e373668aba0b98c1d57c6"
        ),
        "dev": CorpusFile(
            "devset.csv", _E2E, "fc26b78cdb849c80545f513b223d1e051138b43882eeb79e3eb153e689c864f9"
        ),
        "test": CorpusFile(
            "testset_w_refs.csv",
            _E2E,
            "edc8db685e39bb9824d5bd70c18b1c9b0412d14b527aa960e2d1c8251ee15ccd",
        ),
    },
    "dart": {
        "train": CorpusFile(
            "dart-v1.1.1-full-train.json",
            f"{_DART}/dart-v1.1.1-full-train.json",
            fallback="dart-v1.1.1-train-regrouped.json",
        ),
        "dev": _dart(
            "dart-v1.1.1-full-dev.json",
            "56606eac12baa7f0ddb81c61890f9f1a95bace4df8f8989852786358fe5d2b88",
        ),
        "test": _dart(
            "dart-v1.1.1-full-test.xml",
            "4f6994d633030278798c114555549a13202780fe0d78ee2e7ac7dcce45a8e233",
        ),
    },
    "sst2": {
        "train": CorpusFile(
            "train.tsv",
            f"{_GLUE}/SST-2.zip",
            "48eac26399f8456935f81dd9e3a745c1430adb6c62e233ccfe22db4a0d15d1d1",
        ),
        "dev": CorpusFile(
            "dev.tsv",
            f"{_GLUE}/SST-2.zip",
            "54a9c12c77e402fc14d6a66a506f24d999f596b0176eb777c972cccc2f9cc4b0",
        ),
    },
    "qnli": {
        "train": CorpusFile(
            "train.tsv",
            f"{_GLUE}/QNLIv2.zip",
            fallback="train_sample.tsv",
            fallback_note="Using a slice of QNLI: 9,999 of its 104,743 training pairs.",
        ),
        "dev": CorpusFile(
            "dev.tsv",
            f"{_GLUE}/QNLIv2.zip",
            "ac19409dcb04631eaaa094bdebdcf621086bc352503dfb6a1a648b614986f4fd",
        ),
    },
    "mnli": {
        "train": CorpusFile(
            "train.tsv",
            f"{_GLUE}/MNLI.zip",
            fallback="train_sample.jsonl",
            fallback_note="Using a slice of MNLI: 9,999 of its 392,702 training pairs.",
        ),
        "dev": CorpusFile("dev_matched.tsv", f"{_GLUE}/MNLI.zip", fallback="dev_matched.jsonl"),
    },
    "adult": {
        "train": CorpusFile(
            "adult.data",
            f"{_ADULT}/adult.data",
            "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
        ),
        "test": CorpusFile(
            "adult.test",
            f"{_ADULT}/adult.test",
            "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
        ),
    },
    "samsum": {
        "train": CorpusFile(
            "train.json",
            _SAMSUM,
            "c0df0898ad4322462cb73959f0ca820b31c4dc27e44b1ef64fbc34f7e12f1cb5",
        ),
        "dev": CorpusFile(
            "val.json", _SAMSUM, "f291b34ea2a851c4fd67bc9e1c05003f0dde2c2ae1a501ba733b9d97b6166349"
        ),
        "test": CorpusFile(
            "test.json", _SAMSUM, "eb5ac232d04982fdf70766b10bd07223732d8de0b817a0ab2a30a79ea99a693a"
        ),
    },
}

# GLUE's names for MNLI's columns, and those of its other editions, which the recipes use.
_MNLI_COLUMNS = {"sentence1": "premise", "sentence2": "hypothesis", "gold_label": "label"}


def fetch_corpus(name: str, data_dir: Path, data_from: Path | None) -> str | None:
    """Fill each split's folder that has no file yet; return a note if one holds only a slice."""
    notes = []
    with tempfile.TemporaryDirectory() as scratch:
        for split, part in CORPORA[name].items():
            folder = data_dir / name / split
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
            if part.fallback and part.fallback_note and find_packed(part.fallback, folder):
                notes.append(part.fallback_note)
    return " ".join(notes) or None


def _find_part(part: CorpusFile, corpus: str, data_from: Path, remedy: str) -> Path:
    for name in filter(None, (part.name, part.fallback)):
        if source := find_packed(name, data_from / corpus, data_from):
            return source
    raise InputError(f"{data_from}: has no {corpus}/{part.name}. {remedy}")


def _download_part(part: CorpusFile, scratch: Path, remedy: str) -> Path:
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
    spec = ColumnSpec(tuple(("input", column) for column in _MNLI_COLUMNS))
    with target.open("w", encoding="utf-8") as lines:
        for table in open_tables([glue], spec, Dialect(quoted=False), Counter()):
            for _, cells in table.rows():
                print(json.dumps(dict(zip(_MNLI_COLUMNS.values(), cells, strict=True))), file=lines)
