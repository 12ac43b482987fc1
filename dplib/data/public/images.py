"""Lay a recipe's public images out as NAME/train and NAME/test, whatever their origin."""

import gzip
import tarfile
import tempfile
from collections import Counter
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np

from dplib.data.images.config import ImageFormat
from dplib.data.images.formats import read_batches
from dplib.data.images.labels import own_labels
from dplib.data.io.files import READ_ERRORS, copy_into, find_packed, unreadable, write_whole
from dplib.data.public.download import download
from dplib.errors import InputError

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
