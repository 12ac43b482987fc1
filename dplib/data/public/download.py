"""Download public images and corpora, and lay each out as NAME/train, dev and test."""

import gzip
import json
import shutil
import sys
import tarfile
import tempfile
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import file_digest, sha256
from pathlib import Path, PurePath

import numpy as np
from platformdirs import user_cache_path

from dplib.data.images.config import ImageFormat
from dplib.data.images.formats import read_batches
from dplib.data.images.reader import own_labels
from dplib.data.io.files import READ_ERRORS, copy_into, find_packed, unreadable, write_whole
from dplib.data.io.reader import open_tables
from dplib.data.io.table import ColumnSpec, Dialect
from dplib.errors import InputError

_RETRIES = 3
# The London Datastore is reported to turn away the default agents of some libraries.
_HEADERS = {"User-Agent": "dplib-pipeline", "Accept-Encoding": "identity"}
IDX_URLS = {
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist",
    "fashion-mnist": "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion",
}
_IDX_FILES = {
    "train-images-idx3-ubyte": "train",
    "train-labels-idx1-ubyte": "train",
    "t10k-images-idx3-ubyte": "test",
    "t10k-labels-idx1-ubyte": "test",
}
# Of those files, unpacked.
IDX_SHA256 = {
    "mnist": (
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
    "fashion-mnist": (None,) * 4,
}
CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
# Several users of the archive have recorded this checksum.
CIFAR_SHA256 = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
_CIFAR_ARCHIVE, _CIFAR_SLICE = "cifar-10-python.tar", "cifar10_jpeg_subset.tar"
_CIFAR_MEMBERS = {
    "train": ("train/", "cifar-10-batches-py/data_batch_"),
    "test": ("test/", "cifar-10-batches-py/test_batch"),
}
_FASHION_SLICE, _FASHION_CUT = "train10k-images-idx3-ubyte", "slice.npz"
_E2E = "https://github.com/tuetschek/e2e-dataset/releases/download/v1.0.0/e2e-dataset.zip"
_DART = "https://raw.githubusercontent.com/Yale-LILY/dart/master/data/v1.1.1"
_GLUE = "https://dl.fbaipublicfiles.com/glue/data"
_ADULT = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult"
_SAMSUM = "https://arxiv.org/src/1911.12237v2/anc/corpus.7z"


def cache_folder() -> Path:
    """Where downloads outlive a workspace that could not be made."""
    return user_cache_path("dplib")


def download(url: str, sha256: str | None, target: Path, remedy: str) -> None:
    """Save a file with pooch, which retries, checks the hash and never leaves half a file.

    Args:
        url: Where the file is published.
        sha256: The file's hash, if it is known.
        target: Where to save the file, unless it is there already.
        remedy: The sentence that tells the user what to do if the download fails.
    """
    import pooch
    import requests

    name = target.name
    store = pooch.Pooch(target.parent, "", {name: sha256}, {name: url}, retry_if_failed=_RETRIES)
    downloader = pooch.HTTPDownloader(sys.stderr.isatty(), chunk_size=2**16, headers=_HEADERS)
    try:
        store.fetch(name, downloader=downloader)
        return
    except requests.HTTPError as error:
        cause = f"HTTP {getattr(error.response, 'status_code', 'error')}"
    except requests.exceptions.ChunkedEncodingError:  # its name for any answer that is cut
        cause = "the connection was cut"
    except requests.RequestException as error:
        cause = type(error).__name__
    except ValueError:
        cause = "its checksum is not the known one"
    raise InputError(f"Could not download {url} ({cause}). {remedy}")


def fetch_idx(name: str, data_dir: Path, data_from: Path | None) -> None:
    """Bring each of the four files that is not there yet."""
    local = name.replace("-", "_")
    for (file, split), checksum in zip(_IDX_FILES.items(), IDX_SHA256[name], strict=True):
        folder, url = data_dir / name / split, f"{IDX_URLS[name]}/{file}.gz"
        if find_packed(file, folder):
            continue
        remedy = f"Get it from {url}, put it in FOLDER/{local}, and pass --data-from FOLDER."
        if data_from is None:
            write_whole(folder / f"{file}.gz", partial(_download_gzip, url, checksum, remedy))
        elif source := find_packed(file, data_from / local, data_from):
            copy_into(source, folder)
        else:
            raise InputError(f"{data_from}: has no {local}/{file}. {remedy}")


def fetch_fashion(data_dir: Path, data_from: Path | None) -> str | None:
    """The publisher's files or, where a local folder has only that, a slice cut in two."""
    folder = data_dir / "fashion-mnist"
    places = (data_from / "fashion_mnist", data_from) if data_from else ()
    is_whole = find_packed("train-images-idx3-ubyte", folder / "train", *places)
    if not (folder / "test" / _FASHION_CUT).exists():
        if is_whole or not (source := find_packed(_FASHION_SLICE, *places)):
            fetch_idx("fashion-mnist", data_dir, data_from)
            return None
        _cut_in_two(source, folder)
    return (
        "Using a slice of Fashion-MNIST: of its first 10,000 training images, 8,000 to train on "
        "and 2,000 in place of its test set."
    )


def fetch_cifar(data_dir: Path, data_from: Path | None) -> str | None:
    """Divide the publisher's archive, or a slice of it in JPEG, into an archive for each split."""
    folder = data_dir / "cifar10"
    remedy = f"Get it from {CIFAR_URL}, put it in FOLDER/cifar10, and pass --data-from FOLDER."
    if absent := [split for split in _CIFAR_MEMBERS if not any((folder / split).glob("[!.]*"))]:
        with tempfile.TemporaryDirectory() as scratch:
            if data_from is None:
                download(CIFAR_URL, CIFAR_SHA256, Path(scratch, f"{_CIFAR_ARCHIVE}.gz"), remedy)
            places = (data_from / "cifar10", data_from) if data_from else (Path(scratch),)
            source = find_packed(_CIFAR_ARCHIVE, *places) or find_packed(_CIFAR_SLICE, *places)
            if not source:
                raise InputError(f"{data_from}: has no cifar10/{_CIFAR_ARCHIVE}.gz. {remedy}")
            for split in absent:
                target = folder / split / f"{source.name.partition('.')[0]}.tar"
                write_whole(target, partial(_repack, source, _CIFAR_MEMBERS[split]))
    if not (folder / "train" / _CIFAR_SLICE).exists():
        return None
    return (
        "Using a slice of CIFAR-10 in lossy JPEG: 8,000 of its 50,000 training images and 2,000 "
        "of its test images. Accuracy is not comparable with published figures."
    )


def _download_gzip(url: str, checksum: str | None, remedy: str, target: Path) -> None:
    download(url, None, target, remedy)
    try:
        found = sha256(gzip.decompress(target.read_bytes())).hexdigest()
    except READ_ERRORS:
        raise InputError(f"{url}: is not a whole gzip file. {remedy}") from None
    if checksum and found != checksum:
        raise InputError(f"{url}: its checksum is not the known one. {remedy}")


def _cut_in_two(source: Path, folder: Path) -> None:
    format = ImageFormat(shape=(28, 28), classes=tuple("0123456789"))
    [batch] = read_batches(source, "--data-from", format, Counter())
    images, labels = batch.pixels, own_labels([batch], format.classes)["label"].to_numpy()
    cut = len(images) * 4 // 5
    for split, rows in (("train", slice(cut)), ("test", slice(cut, None))):
        save = partial(np.savez_compressed, images=images[rows], labels=labels[rows])
        write_whole(folder / split / _FASHION_CUT, save)


def _repack(source: Path, prefixes: tuple[str, ...], target: Path) -> None:
    try:
        with tarfile.open(source) as whole, tarfile.open(target, "w") as part:
            for member in whole:
                if member.isfile() and member.name.startswith(prefixes):
                    part.addfile(member, whole.extractfile(member))
    except (*READ_ERRORS, tarfile.TarError) as error:
        raise unreadable(str(source), error) from None


@dataclass(frozen=True)
class CorpusFile:
    """One file of a corpus."""

    name: str
    url: str  # of the file, or of the archive that holds it
    fallback: str | None = None  # another file that a local folder may have in its place
    fallback_note: str | None = None


CORPORA: dict[str, dict[str, CorpusFile]] = {
    "e2e": {
        "train": CorpusFile("trainset.csv", _E2E),
        "dev": CorpusFile("devset.csv", _E2E),
        "test": CorpusFile("testset_w_refs.csv", _E2E),
    },
    "dart": {
        "train": CorpusFile(
            "dart-v1.1.1-full-train.json",
            f"{_DART}/dart-v1.1.1-full-train.json",
            fallback="dart-v1.1.1-train-regrouped.json",
        ),
        "dev": CorpusFile("dart-v1.1.1-full-dev.json", f"{_DART}/dart-v1.1.1-full-dev.json"),
        "test": CorpusFile("dart-v1.1.1-full-test.xml", f"{_DART}/dart-v1.1.1-full-test.xml"),
    },
    "sst2": {
        "train": CorpusFile("train.tsv", f"{_GLUE}/SST-2.zip"),
        "dev": CorpusFile("dev.tsv", f"{_GLUE}/SST-2.zip"),
    },
    "qnli": {
        "train": CorpusFile(
            "train.tsv",
            f"{_GLUE}/QNLIv2.zip",
            fallback="train_sample.tsv",
            fallback_note="Using a slice of QNLI: 9,999 of its 104,743 training pairs.",
        ),
        "dev": CorpusFile("dev.tsv", f"{_GLUE}/QNLIv2.zip"),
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
        "train": CorpusFile("adult.data", f"{_ADULT}/adult.data"),
        "test": CorpusFile("adult.test", f"{_ADULT}/adult.test"),
    },
    "samsum": {
        "train": CorpusFile("train.json", _SAMSUM),
        "dev": CorpusFile("val.json", _SAMSUM),
        "test": CorpusFile("test.json", _SAMSUM),
    },
}
# Of each file itself, unpacked, where it is known.
CORPUS_SHA256 = {
    "e2e/train": "f27d48df45815288ab15619d47a79028c300fbb7f42e373668aba0b98c1d57c6",
    "e2e/dev": "fc26b78cdb849c80545f513b223d1e051138b43882eeb79e3eb153e689c864f9",
    "e2e/test": "edc8db685e39bb9824d5bd70c18b1c9b0412d14b527aa960e2d1c8251ee15ccd",
    "dart/dev": "56606eac12baa7f0ddb81c61890f9f1a95bace4df8f8989852786358fe5d2b88",
    "dart/test": "4f6994d633030278798c114555549a13202780fe0d78ee2e7ac7dcce45a8e233",
    "sst2/train": "48eac26399f8456935f81dd9e3a745c1430adb6c62e233ccfe22db4a0d15d1d1",
    "sst2/dev": "54a9c12c77e402fc14d6a66a506f24d999f596b0176eb777c972cccc2f9cc4b0",
    "qnli/dev": "ac19409dcb04631eaaa094bdebdcf621086bc352503dfb6a1a648b614986f4fd",
    "adult/train": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult/test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
    "samsum/train": "c0df0898ad4322462cb73959f0ca820b31c4dc27e44b1ef64fbc34f7e12f1cb5",
    "samsum/dev": "f291b34ea2a851c4fd67bc9e1c05003f0dde2c2ae1a501ba733b9d97b6166349",
    "samsum/test": "eb5ac232d04982fdf70766b10bd07223732d8de0b817a0ab2a30a79ea99a693a",
}

# GLUE's names for MNLI's columns, and those of its other editions, which the recipes use.
_MNLI_COLUMNS = {"sentence1": "premise", "sentence2": "hypothesis", "gold_label": "label"}


def fetch_corpus(
    name: str, data_dir: Path, data_from: Path | None, splits: Sequence[str] | None = None
) -> str | None:
    """Fill each split's folder that has no file yet; return a note if one holds only a slice."""
    notes = []
    with tempfile.TemporaryDirectory() as scratch:
        for split in splits or CORPORA[name]:
            part, folder = CORPORA[name][split], data_dir / name / split
            if not any(folder.glob("[!.]*")):
                remedy = (
                    f"Get {part.name} from {part.url}, put it unpacked in FOLDER/{name}, and pass "
                    "--data-from FOLDER."
                )
                if data_from is None:
                    source = _download_part(
                        part, CORPUS_SHA256.get(f"{name}/{split}"), scratch, remedy
                    )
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


def _download_part(part: CorpusFile, sha256: str | None, scratch: str, remedy: str) -> Path:
    if part.url.endswith(".7z"):
        raise InputError(f"This corpus comes as a 7z archive, which is not unpacked here. {remedy}")
    downloaded, file = Path(scratch, PurePath(part.url).name), Path(scratch, part.name)
    if not downloaded.exists():
        download(part.url, None, downloaded, remedy)
    if downloaded != file and not _extract(downloaded, file):
        raise InputError(f"{part.url}: is not a zip archive that holds {part.name}. {remedy}")
    with file.open("rb") as content:
        if sha256 and file_digest(content, "sha256").hexdigest() != sha256:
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
