import gzip
import hashlib
import json
import struct
import tarfile
import threading
import zipfile
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from dplib.data.public import dart40, download, sources
from dplib.data.public.download import CORPORA
from dplib.errors import InputError
from tests.support.readers import read_text

ETT = {"ETTh1.csv": b"date,OT\n2016-07-01,1\n", "ETTm1.csv": b"date,OT\n2016-07-01,2\n"}
ARCHIVE = "Partitioned LCL Data.zip"


def write_release(path):
    """Three made-up homes in the publisher's layout, with the second split between two files."""
    rows = []
    for home in (1, 2, 3):
        for step in range(6):
            time = datetime(2012, 12, 31, 23) + timedelta(minutes=30 * step)
            rows.append(f"MAC{home},Std,{time}.0000000, {home}.{step} ")
        rows += [rows[-1], f"MAC{home},Std,2013-01-01 00:37:27.0000000,Null"]
    with zipfile.ZipFile(path, "w") as archive:
        for number, part in enumerate((rows[:11], rows[11:])):
            lines = ["LCLid,stdorToU,DateTime,KWH/hh (per half hour) ", *part, ""]
            archive.writestr(f"Small LCL Data/LCL-June2015v2_{number}.csv", "\r\n".join(lines))


@pytest.fixture(autouse=True)
def publisher(tmp_path, monkeypatch):
    """A folder served on loopback, in place of every publisher."""
    site = tmp_path / "site"
    site.mkdir()
    for name, content in ETT.items():
        (site / name).write_bytes(content)
    write_release(site / ARCHIVE)
    sums = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in site.iterdir()}
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("dplib.data.public.download._RETRIES", 0)
        monkeypatch.setattr(
            "dplib.data.public.download.user_cache_path", lambda name: tmp_path / "cache"
        )
        monkeypatch.setattr(sources, "ETT_URL", url)
        monkeypatch.setattr(sources, "ETT_SHA256", {name: sums[name] for name in ETT})
        monkeypatch.setattr(sources, "LONDON_URL", f"{url}/{ARCHIVE}")
        monkeypatch.setattr(sources, "LONDON_SHA256", sums[ARCHIVE])
        monkeypatch.setattr(download, "IDX_URLS", dict.fromkeys(download.IDX_URLS, url))
        monkeypatch.setattr(download, "CIFAR_URL", f"{url}/cifar.tar.gz")
        monkeypatch.setattr(download, "CORPUS_SHA256", {**download.CORPUS_SHA256})
        for name, parts in CORPORA.items():
            local = {
                side: replace(part, url=f"{url}/{part.url.rpartition('/')[2]}")
                for side, part in parts.items()
            }
            monkeypatch.setitem(CORPORA, name, local)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        server.shutdown()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_ett_is_downloaded(tmp_path):
    assert sources.fetch("ett", tmp_path / "data", None) is None
    assert contents(tmp_path / "data") == ETT


def test_local_files_are_copied_as_they_are_and_overwrite_nothing(tmp_path):
    packed = {f"{name}.gz": gzip.compress(content) for name, content in ETT.items()}
    (tmp_path / "ett").mkdir()
    for name, content in packed.items():
        (tmp_path / "ett" / name).write_bytes(content)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "ETTm1.csv").write_bytes(b"mine")
    sources.fetch("ett", tmp_path / "data", tmp_path)
    assert contents(tmp_path / "data") == {
        "ETTh1.csv.gz": packed["ETTh1.csv.gz"],
        "ETTm1.csv": b"mine",
    }


@pytest.mark.parametrize("downloaded", [True, False])
def test_the_london_archive_becomes_a_slice_of_day_rows(
    tmp_path, publisher, read, monkeypatch, downloaded
):
    monkeypatch.setattr(sources, "HOUSEHOLDS", 2)
    assert "slice" in sources.fetch("london", tmp_path / "data", None if downloaded else publisher)
    folder = tmp_path / "data" / "london"
    assert [*contents(folder)] == ["lcl_2013q1_day_rows.csv.gz"]
    table, _ = read(folder, unit="LCLid", time="Date")
    assert (table.height, table["time"].min()) == (48, datetime(2013, 1, 1))
    assert table.drop_nulls()["unit"].to_list() == ["MAC1", "MAC1", "MAC2", "MAC2"]
    assert table["value_0"].drop_nulls().to_list() == pytest.approx([2.5, 2.9, 4.5, 4.9])


@pytest.mark.parametrize("downloaded", [True, False])
def test_one_household_is_taken_whole_from_the_london_archive(
    tmp_path, publisher, read, monkeypatch, downloaded
):
    fetch = partial(sources.fetch, "adaln-london", tmp_path / "data")
    with pytest.raises(InputError, match="no readings of MAC000002"):
        fetch(None if downloaded else publisher)
    monkeypatch.setattr(sources, "HOME", "MAC2")
    fetch(None if downloaded else publisher)
    table, _ = read(
        tmp_path / "data", unit=None, time="DateTime", values=["KWH/hh (per half hour)"]
    )
    assert table["value_0"].drop_nulls().to_list() == pytest.approx([4.1, 4.5, 4.9])


@pytest.mark.parametrize(("recipe", "name"), [("ett", "ETTh1.csv"), ("london", ARCHIVE)])
@pytest.mark.parametrize("cause", ["HTTP 404", "checksum"])
def test_a_failed_download_names_the_remedy(tmp_path, publisher, recipe, name, cause):
    if cause == "checksum":
        (publisher / name).write_text("<html>Sign in</html>")
    else:
        (publisher / name).unlink()
    with pytest.raises(InputError, match=f"{cause}.*--data-from"):
        sources.fetch(recipe, tmp_path / "data", None)
    assert not [*(tmp_path / "data").rglob("*")]


@pytest.mark.parametrize(
    "recipe",
    [
        "ett",
        "london",
        "adaln-london",
        "e2e-paper",
        "dart40-study",
        "samsum",
        "fashion-mnist",
        "cifar10",
    ],
)
@pytest.mark.parametrize(("folder", "cause"), [(".", "has no"), ("absent", "no such folder")])
def test_a_local_folder_without_the_files_is_refused(tmp_path, recipe, folder, cause):
    with pytest.raises(InputError, match=cause):
        sources.fetch(recipe, tmp_path / "data", tmp_path / folder)


def publish(site, corpus, content):
    """Serve each file of a corpus as its publisher does, and expect this content's checksum."""
    for side, part in CORPORA[corpus].items():
        served = site / part.url.rpartition("/")[2]
        if served.suffix == ".zip":
            with zipfile.ZipFile(served, "a") as archive:
                archive.writestr(f"corpus/original/{part.name}", "another file")
                archive.writestr(f"corpus/{part.name}", content)
        else:
            served.write_bytes(content)
        download.CORPUS_SHA256[f"{corpus}/{side}"] = hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize("recipe", ["e2e", "dart-paper", "sst2-study", "qnli", "adult"])
def test_a_corpus_is_downloaded_into_a_folder_for_each_side(tmp_path, publisher, recipe):
    corpus = recipe.partition("-")[0]
    publish(publisher, corpus, b"texts")
    assert sources.fetch(recipe, tmp_path / "data", None) is None
    assert {side.name: contents(side) for side in (tmp_path / "data" / corpus).iterdir()} == {
        side: {part.name: b"texts"} for side, part in CORPORA[corpus].items()
    }


def test_dart40_has_each_text_of_one_triple_once_under_the_commonest_predicates(
    tmp_path, publisher, monkeypatch
):
    def entry(predicates, *texts):
        triples = [["a | b", each, "c"] for each in predicates]
        return {"tripleset": triples, "annotations": [{"text": text} for text in texts]}

    entries = [entry(["CITY"], "one ", "two"), entry(["year"], "one", "three")]
    entries += [entry(["club"], "four"), entry(["year", "club"], "five", "six")]
    publish(publisher, "dart", json.dumps(entries).encode())
    monkeypatch.setattr(dart40, "CLASSES", 2)
    sources.fetch("dart40-study", tmp_path / "data", None)
    lines = (tmp_path / "data/dart40/texts.jsonl").read_text().splitlines()
    expected = [("four", "club"), ("one", "city"), ("two", "city")]
    assert [(*json.loads(line).values(),) for line in lines] == expected


@pytest.mark.parametrize("content", [b"<html>", b"[1]", b'[{"tripleset": [["a"]]}]'])
def test_dart40_refuses_other_files(tmp_path, publisher, content):
    publish(publisher, "dart", content)
    with pytest.raises(InputError, match=r"full-train\.json.*is not a"):
        sources.fetch("dart40-study", tmp_path / "data", None)


def test_mnli_has_the_same_columns_from_either_origin(tmp_path, publisher, texts):
    publish(publisher, "mnli", b'index\tsentence1\tsentence2\tgold_label\n0\t"a"\tb\tneutral\n')
    sources.fetch("mnli", tmp_path / "data", None)
    keys = {"input": ["premise", "hypothesis"], "label": "label", "classes": ["other", "neutral"]}
    table, _ = read_text(texts(tmp_path / "data" / "mnli" / "dev", **keys))
    assert table.drop("side", "unit").rows() == [('"a"', "b", 1)]


def test_a_slice_is_announced_each_time_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "qnli").mkdir()
    for content in (b"first", b"second"):
        for name in ("train_sample.tsv.xz", "dev.tsv"):
            (tmp_path / "qnli" / name).write_bytes(content)
        assert "slice" in sources.fetch("qnli", tmp_path / "data", tmp_path)
    assert contents(tmp_path / "data" / "qnli" / "train") == {"train_sample.tsv.xz": b"first"}


@pytest.mark.parametrize(
    ("corpus", "cause"),
    [("sst2", "checksum"), ("qnli", "not a zip"), ("e2e", "HTTP 404"), ("samsum", "7z")],
)
def test_a_corpus_that_cannot_be_had_names_the_remedy(tmp_path, publisher, corpus, cause):
    with zipfile.ZipFile(publisher / "SST-2.zip", "w") as archive:
        archive.writestr("SST-2/train.tsv", "changed")
    (publisher / "QNLIv2.zip").write_text("<html>Sign in</html>")
    with pytest.raises(InputError, match=f"{cause}.*--data-from"):
        sources.fetch(corpus, tmp_path / "data", None)
    assert not (tmp_path / "data").exists()


def test_idx_files_are_downloaded_and_checked_unpacked(tmp_path, publisher, monkeypatch):
    names = {
        side: [f"{prefix}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
        for side, prefix in (("train", "train"), ("test", "t10k"))
    }
    for name in (*names["train"], *names["test"]):
        (publisher / name).write_bytes(gzip.compress(b"images"))
    with pytest.raises(InputError, match=r"checksum.*--data-from"):
        sources.fetch("mnist", tmp_path / "data", None)
    assert not contents(tmp_path / "data/mnist/train")
    monkeypatch.setitem(download.IDX_SHA256, "mnist", [hashlib.sha256(b"images").hexdigest()] * 4)
    for name in ("mnist", "fashion-mnist"):
        assert sources.fetch(f"{name}-study", tmp_path / "data", None) is None
        assert {side: sorted(contents(tmp_path / "data" / name / side)) for side in names} == names


def test_a_local_slice_of_fashion_mnist_is_cut_in_two(tmp_path):
    images = struct.pack(">4I", 0x803, 10, 28, 28) + bytes(10 * 28 * 28)
    labels = struct.pack(">2I", 0x801, 10) + bytes(range(10))
    (tmp_path / "train10k-images-idx3-ubyte").write_bytes(images)
    (tmp_path / "train10k-labels-idx1-ubyte").write_bytes(labels)
    assert "a slice" in sources.fetch("fashion-mnist", tmp_path / "data", tmp_path)
    for side, expected in (("train", range(8)), ("test", range(8, 10))):
        with np.load(tmp_path / "data/fashion-mnist" / side / "slice.npz") as arrays:
            assert arrays["labels"].tolist() == [*expected]


def test_cifar_is_parted_into_its_sides(tmp_path, publisher, monkeypatch):
    with tarfile.open(publisher / "cifar.tar.gz", "w:gz") as archive:
        for name in ("data_batch_1", "test_batch", "batches.meta"):
            archive.add(publisher / "ETTh1.csv", f"cifar-10-batches-py/{name}")
    checksum = hashlib.sha256((publisher / "cifar.tar.gz").read_bytes()).hexdigest()
    monkeypatch.setattr(download, "CIFAR_SHA256", checksum)
    assert sources.fetch("cifar10", tmp_path / "data", None) is None
    for side, name in (("train", "data_batch_1"), ("test", "test_batch")):
        with tarfile.open(tmp_path / "data/cifar10" / side / "cifar-10-python.tar") as part:
            assert part.getnames() == [f"cifar-10-batches-py/{name}"]


def test_simulated_data_leaves_dvc_a_file_to_track(tmp_path):
    assert sources.fetch("two-patch-study", tmp_path / "data", None) is None
    assert contents(tmp_path / "data")
