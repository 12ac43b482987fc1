import gzip
import io
import lzma
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import polars as pl
import pytest
from PIL import Image
from pydantic import ValidationError
from sklearn.datasets import load_digits

from dplib.data.images import entries, formats
from dplib.data.images.config import ImageDataset
from dplib.data.images.reader import READER, read_images
from dplib.data.public.sources import fetch
from dplib.data.quality import DESCRIPTIONS
from dplib.data.records import digest_records
from dplib.data.simulated import samples
from dplib.errors import InputError
from tests.support.readers import splits_of

RNG = np.random.default_rng(0)
GREY = RNG.integers(256, size=(200, 6, 8), dtype=np.uint8)
COLOUR = RNG.integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(200) % 2
CLASSES = ["cat", "licence plate"]
CIFAR = "airplane automobile bird cat deer dog frog horse ship truck"
PRIVATE = {"public": False, "population": 200, "budget": {"epsilon": 1, "delta": 1e-5}}


def encoded(image, format="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def npz(**arrays):
    np.savez_compressed(content := io.BytesIO(), **arrays)
    return content.getvalue()


def idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def tar(files, mode="w:gz"):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def by_class(images, under=""):
    return {f"{under}{CLASSES[i % 2]}/{i}.png": encoded(each) for i, each in enumerate(images)}


def pixels(table):
    return table["pixels"].to_numpy()


def records(table):
    return sorted(zip(map(bytes, pixels(table)), table["label"], strict=True))


def split(dataset):
    return splits_of(dataset)


@pytest.fixture
def images(tmp_path, monkeypatch):
    """Write files under d/, and declare them; by default as 6 by 8 and grey."""
    monkeypatch.chdir(tmp_path)

    def images(files, path="d", **keys):
        for name, content in files.items():
            (tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "d" / name).write_bytes(content)
        keys = {"shape": [6, 8], "classes": CLASSES, "public": True, **keys}
        return ImageDataset(kind="images", path=path, **keys)

    return images


X, Y = GREY[:4], LABELS[:4]
STRAY = {".DS_Store": b"x", "__MACOSX/cat/._0.png": b"x", "cat/Thumbs.db": b"x", "notes.txt": b"x"}
IDX = {
    "a-images-idx3-ubyte.gz": gzip.compress(idx(X)),
    "a-labels-idx1-ubyte.xz": lzma.compress(idx(Y)),
}
SPLIT_ARCHIVE = by_class(X, "./all/train/") | by_class(GREY[9:11], "./all/test/")
FORMS = {
    "folders": (by_class(X) | STRAY, "d"),
    "glob": (by_class(X), "d/*/*.png"),
    "zip": ({"a.ZIP": zipped(by_class(X, "top/") | STRAY)}, "d"),
    "windows-zip": (
        {"a.zip": zipped({k.replace("/", "\\"): v for k, v in by_class(X).items()})},
        "d",
    ),
    "tar": ({"a.tar": tar(by_class(X) | STRAY, "w")}, "d/a.tar"),
    "in-tar": ({"a.tar.xz": tar(SPLIT_ARCHIVE, "w:xz")}, "d/a.tar.xz/all/train/"),
    "glob-in-zip": ({"a.zip": zipped(SPLIT_ARCHIVE)}, "d/*.zip/*/train"),
    "idx": (IDX, "d"),
    "idx-file": (IDX, "d/a-images-idx3-ubyte.gz"),
    "idx-in-zip": ({"a.zip": zipped({"images.idx3": idx(X), "labels.idx1": idx(Y)})}, "d"),
    "npz": ({"a.npz": npz(images=X, labels=Y)}, "d"),
    "npz-floats": ({"a.npz": npz(X=np.float32(X[..., None] / 255), y=Y / 1)}, "d"),
    "npz-names": ({"a.npz": npz(data=X[:, None].astype(int), target=np.array(CLASSES)[Y])}, "d"),
    "keras": ({"a.npz": npz(x_train=X, y_train=Y, x_test=GREY, y_test=LABELS)}, "d/a.npz/train"),
    "medmnist": ({"a.npz": npz(val_images=X, val_labels=Y[:, None])}, "d/a.npz/val"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_records(images, form):
    dataset = images(*FORMS[form])
    table, quality = READER.read(dataset)
    READER.validate(dataset, table)
    assert records(table) == sorted(zip(map(bytes, X), Y, strict=True))
    assert quality.keys() <= DESCRIPTIONS.keys()


def python_2_batch(rows):
    """The publisher's opcodes, which Python 3 cannot write."""
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x04M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff"
        b"\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<I", rows.size)
        + rows.tobytes()
        + b"tbU\x06labels](K\x00K\x01K\x00K\x01eu."
    )


@pytest.mark.parametrize("form", ["publisher", 2, 4, 5, "binary", "png", "npz"])
def test_colour_has_its_channel_first(images, form):
    rows = np.stack([COLOUR[..., channel] for channel in range(3)], 1).reshape(4, -1)
    if form == "publisher":
        assert (pickle.loads(python_2_batch(rows), encoding="latin1")["data"] == rows).all()
        files = {"a.tar.gz": tar({"c/data_batch_1": python_2_batch(rows), "c/batches.meta": b""})}
    elif form == "binary":
        files = {"data_batch_1.bin": np.column_stack([Y, rows]).astype(np.uint8).tobytes()}
    elif form in ("png", "npz"):
        files = by_class(COLOUR) if form == "png" else {"a.npz": npz(x=COLOUR, y=Y)}
    else:
        batch = {b"data": np.asfortranarray(rows), b"labels": Y.tolist()}
        files = {"test_batch": pickle.dumps(batch, form)}
    table, _ = READER.read(images(files, shape=[32, 32, 3]))
    assert records(table) == sorted(zip(map(bytes, rows), Y, strict=True))


def test_a_pickle_runs_nothing(images, tmp_path):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="data_batch_1: the pickle holds more than plain arrays"):
        READER.read(images({"data_batch_1": pickle.dumps({"data": Command()})}))
    assert not (tmp_path / "ran").exists()


def test_a_picture_is_read_as_a_viewer_shows_it(images):
    grey, exif = GREY[0], Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    opaque = np.where(grey > 99, 255, 0).astype(np.uint8)
    palette = Image.fromarray(255 - grey).convert("P")
    palette.putpalette([255 - level for level in range(256) for _ in "rgb"])
    forms = [
        (encoded(grey.astype(np.uint16) * 257), grey),
        (encoded(palette), grey),
        (encoded(np.dstack([grey] * 3)), grey),
        (encoded(np.dstack([grey] * 3 + [opaque])), np.where(opaque, grey, 255)),
        (encoded(grey > 99), opaque),
        (encoded(np.rot90(grey), exif=exif), grey),
        (encoded(np.rot90(grey), "JPEG", quality=100, exif=exif), grey),
    ]
    files = {f"cat/{i}.{'JPG' if i == 6 else 'png'}": form for i, (form, _) in enumerate(forms)}
    table, quality = READER.read(images(files))
    expected = np.array([each.ravel() for _, each in forms], int)
    assert (pixels(table)[:6] == expected[:6]).all()
    assert abs(pixels(table)[6] - expected[6]).max() <= 2
    assert (quality["converted_images"], quality["turned_images"]) == (5, 2)
    coloured = READER.read(images({}, shape=[6, 8, 3]))[0]
    assert (pixels(coloured)[:6] == np.tile(expected[:6], 3)).all()


PNG = encoded(GREY[0])
HUGE_IDX = struct.pack(">4I", 0x803, 2**31, 6, 8)
BAD = {
    "cut": ({"cat/x.png": PNG[:70]}, "cat/x.png: the file is corrupt"),
    "flipped": ({"cat/x.png": PNG[:60] + bytes([PNG[60] ^ 1]) + PNG[61:]}, "x.png: .* corrupt"),
    "cut-jpeg": ({"cat/x.jpg": encoded(GREY[0], "JPEG")[:-20]}, "x.jpg: .* corrupt"),
    "empty": ({"a.zip": zipped({"cat/x.png": b""})}, "a.zip/cat/x.png: .* corrupt"),
    "size": ({"cat/x.png": encoded(GREY[0, :5])}, r"x.png: .* \[5, 8\], and `shape` is \[6, 8\]"),
    "on-its-side": ({"cat/x.png": encoded(GREY[0].T)}, r"x.png: .* \[8, 6\]"),
    "class": ({"dog/x.png": PNG}, "dog/x.png: its folder is not one of `classes`"),
    "tiff": ({"cat/x.tif": b"x"}, "x.tif: .tif files are not read"),
    "cut-tar": ({"a.tar": tar(by_class(X), "w")[:2048]}, "a.tar: .* corrupt"),
    "cut-zip": ({"a.zip": zipped(by_class(X))[:-30]}, "a.zip: .* corrupt"),
    "no-labels": ({"images.idx3": idx(X)}, "images.idx3: has no labels"),
    "few-labels": ({"images.idx3": idx(X), "labels.idx1": idx(Y[:3])}, "idx3: has 4 images"),
    "cut-idx": ({"images.idx3": idx(X)[:-1]}, "images.idx3: .* corrupt"),
    "huge-idx": ({"images.idx3": HUGE_IDX}, "images.idx3: unpacks to over"),
    "twice": (IDX | {"a-images-idx3-ubyte": idx(X)}, "ubyte: is there twice"),
    "label": ({"a.npz": npz(x=X, y=[0, 1, 2, 0])}, "a.npz: the label of image 2 is not"),
    "one-hot": ({"a.npz": npz(x=X, y=np.eye(2)[Y])}, "a.npz: .* one class for each"),
    "floats": ({"a.npz": npz(x=X / 1, y=Y)}, "a.npz: pixels should be"),
    "nan": ({"a.npz": npz(x=X * np.nan, y=Y)}, "a.npz: pixels should be"),
    "objects": ({"a.npz": npz(x=X.astype(object), y=Y)}, "a.npz: .* Python objects"),
    "parts": ({"a.npz": npz(x_train=X, y_train=Y)}, "a.npz: .* add /train to"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_named(images, case):
    files, message = BAD[case]
    with pytest.raises(InputError, match=message):
        READER.read(images(by_class(X) | files))


@pytest.mark.parametrize(
    ("form", "module"), [("tar", entries), ("zip", entries), ("npz", entries), ("folders", formats)]
)
def test_too_many_bytes_are_refused(images, monkeypatch, form, module):
    monkeypatch.setattr(module, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="unpacks to over"):
        READER.read(images(*FORMS[form]))


def test_numbers_name_numbered_classes(images):
    table, _ = READER.read(images({"a.npz": npz(x=X, y=[8, 1, 1, 8])}, classes=[8, 1]))
    assert table["label"].to_list() == [0, 1, 1, 0]


SCANS = {f"{side}/{i}.png": encoded(GREY[i]) for i, side in enumerate(["a", "a", "a", "b"])}
SHEET = """File;patient;label;site
0.png;p;Cat;N
a\\1.png;p;cat;N
2;q;licence plate;
b/3.png;r;cat;S
"""
LISTED = {
    "path": "d/a",
    "test_path": "d/b",
    "labels": "d/l.csv",
    "unit": "patient",
    "group": "site",
}


@pytest.mark.parametrize(("more", "unused"), [("", 0), ("\n8.png;p;cat;N\n9.png;q;cat;N", 2)])
def test_rows_of_labels_that_name_no_image_are_counted(images, more, unused):
    dataset = images(SCANS | {"l.csv": (SHEET + more).encode()}, **LISTED)
    assert READER.inspect(dataset, None)["unused_labels"] == unused


def test_a_table_gives_labels_units_and_groups(images):
    splits = split(images(SCANS | {"l.csv": SHEET.encode()}, **LISTED))
    rows = {
        (side, bytes(row[1]), row[0], *row[2:]) for side in splits for row in splits[side].rows()
    }
    assert rows == {
        ("train", bytes(GREY[0]), "p", 0, "N"),
        ("train", bytes(GREY[1]), "p", 0, "N"),
        ("train", bytes(GREY[2]), "q", 1, ""),
        ("test", bytes(GREY[3]), "r", 0, "S"),
    }


@pytest.mark.parametrize(
    ("files", "line", "message"),
    [
        ({"a/SECRET.png": PNG}, "", "file 4 of d/a, .*: has no row"),
        ({"b/0.png": PNG}, "", "line 2: fits two images. Give"),
        ({"a/SECRET.png": PNG[:70]}, "SECRET;SECRET;cat;N", "l.csv, line 6: .* corrupt"),
        ({"b/SECRET/9.png": encoded(GREY[0].T)}, "9.png;p;cat;N", "l.csv, line 6: .* shape"),
        ({"a/SECRET.tif": b"x"}, "SECRET.tif;p;cat;N", "l.csv, line 6: .tif files"),
        ({"a/SECRET.npz": npz(z=X)}, "SECRET.npz/0;p;cat;N", "l.csv, line 6: has no array"),
        ({"a/SECRET.zip": b"x"}, "", "file 4 of d/a, .* corrupt"),
        ({"a/z.zip": zipped({"SECRET.png": b""})}, "", "a part of file 4 of d/a, .* corrupt"),
        ({"a/SECRET.png": PNG, "a/SECRET.png.gz": b""}, "SECRET;p;cat;N", "line 6: is there twice"),
        ({}, "0.png;SECRET;cat;N", "line 6: names the same image as d/l.csv, line 2"),
        ({}, "9.png;SECRET;SECRET;N", "line 6, column 'label': the label is not"),
        ({}, "9.png;;cat;SECRET", "line 6, column 'patient': the unit's id is empty"),
    ],
)
def test_a_bad_table_is_refused_without_quoting_it(images, files, line, message):
    with pytest.raises(InputError, match=message) as refusal:
        READER.read(images(SCANS | files | {"l.csv": (SHEET + line).encode()}, **LISTED))
    assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize(
    ("file", "message"),
    [("a/9.png", "a/9.png: has no row"), ("b/0.png", "line 2: fits .*d/a/0.png and d/b/0.png")],
)
def test_without_a_unit_a_table_hides_no_file(images, file, message):
    files = SCANS | {file: PNG, "l.csv": SHEET.encode()}
    with pytest.raises(InputError, match=message):
        READER.read(images(files, **LISTED | {"unit": None}))


@pytest.fixture
def chosen(images):
    """A data set of some of the grey images."""

    def chosen(rows=slice(None), name="a.npz", **keys):
        return images({name: npz(x=GREY[rows], y=LABELS[rows])}, f"d/{name}", **keys)

    return chosen


def test_neither_order_nor_another_record_changes_a_record(chosen):
    def placed(rows):
        splits = split(chosen(rows, keep={"cat": 0.5}, padding=0.3, rotation=20))
        named = {(side, row[0], bytes(row[1])) for side in splits for row in splits[side].rows()}
        return named, [digest_records(part, "images") for part in splits.values()]

    rows = [*range(60), 0, 0]
    whole = placed(rows)
    assert placed(rows[::-1]) == whole
    fewer = placed(rows[:5] + rows[15:-1])
    assert fewer[0] < whole[0]
    assert fewer[1] != whole[1]


def test_the_same_images_are_known_in_other_files_and_blank_ones_are_not(images, chosen):
    def marks(dataset):
        return set(READER.identity(dataset, READER.read(dataset)[0]))

    blank = {"p/cat/blank.png": encoded(0 * GREY[0])}
    pictures = marks(images(by_class(X, "p/") | blank, "d/p"))
    assert pictures & marks(chosen(slice(3, 50)))
    others = {"b.npz": npz(x=[*GREY[4:50], 0 * GREY[0]], y=LABELS[:47])}
    assert not pictures & marks(images(others, "d/b.npz"))
    dataset = chosen(slice(50, 99), "c.npz", public_path="d/p")
    assert pictures & READER.public_hashes(dataset, "d/p", READER.read(dataset)[0])


def test_keep_thins_only_the_training_side(chosen):
    whole, half = split(chosen()), split(chosen(keep=0.5))
    rare = split(chosen(keep={"Cat": 0.1, "others": 0.5}))
    assert rare["test"].equals(whole["test"])
    assert 0.38 < half["train"].height / whole["train"].height < 0.62
    assert set(rare["train"]["unit"]) < set(half["train"]["unit"])
    assert rare["train"].filter(label=1).equals(half["train"].filter(label=1))
    assert 2 <= rare["train"].filter(label=0).height <= 16


def test_padding_and_rotation_leave_the_public_side_alone(images):
    files = {"a.npz": npz(x=RNG.integers(99, 256, (40, 8, 8, 3)), y=LABELS[:40])}
    plain, turned, padded = (
        split(images(files, shape=[8, 8, 3], public_records=5, **keys))
        for keys in ({}, {"rotation": 90}, {"padding": 0.75})
    )
    assert plain["public"].equals(turned["public"])
    assert plain["public"].equals(padded["public"])
    for side in ("train", "test"):
        before, after, small = (
            pixels(each[side]).reshape(-1, 3, 8, 8) for each in (plain, turned, padded)
        )
        assert (after == np.rot90(before, axes=(2, 3))).all()
        assert ((small > 0) == np.pad(np.ones((4, 4)), 2)).all()
        assert abs(small[..., 2:6, 2:6].mean((2, 3)) - before.mean((2, 3))).max() < 5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"shape": 28}, "height and the width"),
        ({"shape": [3, 32, 32]}, "height and the width"),
        ({"shape": [2000, 2000]}, "scale them down"),
        ({"unit": "patient"}, "give it in `labels`"),
        ({"keep": {"dog": 0.1}}, "one of `classes`"),
        ({"padding": 0.5, **PRIVATE}, "`public: true`"),
    ],
)
def test_bad_settings_name_the_remedy(images, keys, message):
    with pytest.raises(ValidationError, match=message):
        images({}, **keys)


def test_validation_refuses_another_shape(chosen):
    table = READER.read(chosen())[0].with_columns(pixels=pl.Series(GREY[:, 0]))
    with pytest.raises(InputError, match="breaks its schema"):
        READER.validate(chosen(), table)


def test_unlabelled_images_come_in_a_stable_order(images):
    archive = tar({"z.png": encoded(GREY[3]), "y.png": encoded(GREY[2])})
    table = read_images("d", images({"b.tgz": archive, "a.npz": npz(x=GREY[:2])}).format)
    assert table["name"].to_list() == ["d/a.npz/0", "d/a.npz/1", "d/b.tgz/y.png", "d/b.tgz/z.png"]
    assert (pixels(table) == X.reshape(4, -1)).all()


def test_the_sample_is_the_digits_of_scikit_learn(images, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "HOUSEHOLDS", 1)
    samples.write_samples(tmp_path / "d")
    table, _ = READER.read(images({}, "d/digits.npz", shape=[8, 8], classes=[*range(10)]))
    assert (np.rint(pixels(table) / 255 * 16) == load_digits().data).all()
    assert (table["label"].to_numpy() == load_digits().target).all()


@pytest.mark.parametrize(
    ("recipe", "keys", "sizes", "rarest"),
    [
        ("mnist", {}, [60_000, 10_000], 5421 + 892),
        ("fashion-mnist", {}, [8000, 2000], 942),
        ("cifar10", {"shape": [32, 32, 3], "classes": CIFAR.split()}, [8000, 2000], 1000),
    ],
)
def test_the_real_files_have_their_published_counts(
    images, real_data, tmp_path, recipe, keys, sizes, rarest
):
    assert bool(fetch(recipe, tmp_path, real_data)) == (recipe != "mnist")
    keys = {"shape": [28, 28], "classes": [*range(10)], "test_path": f"{recipe}/test", **keys}
    table, _ = READER.read(images({}, f"{recipe}/train", **keys))
    assert [table.filter(side=side).height for side in ("train", "test")] == sizes
    assert table["label"].value_counts()["count"].min() == rarest
