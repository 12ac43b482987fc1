"""A code book beside the data is skipped and named, and a file of data never is."""

import zipfile

import pytest

from dplib.errors import InputError
from dplib.workspace.proposal import propose
from tests.support.readers import read_text

NOTES = "facts,note\na,b\n"
CODES = "ward_id,description\n1,Emergency\n,\nexit_id,description\n1,Home\n"


@pytest.fixture
def archive(tmp_path):
    def archive(members):
        with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as packed:
            for name, text in members.items():
                packed.writestr(name, text)
        return path

    return archive


def test_init_takes_the_header_from_the_data_and_names_the_code_book(archive, capsys):
    visits = "".join(f"P{n:04},{n % 9},{'yes' if n % 2 else 'no'}\n" for n in range(80))
    members = {"__MACOSX/set/._a.csv": "\0", "set/IDs_mapping.csv": CODES * 50}
    draft = propose(str(archive(members | {"set/v.csv": f"patient_id,days,label\n{visits}"})), {})
    figures = draft.trial()
    assert (figures["units"], figures["files"], figures["skipped_files"]) == (80, 1, 1)
    assert capsys.readouterr().err.count("set/IDs_mapping.csv is skipped") == 1


@pytest.mark.parametrize(
    ("name", "content", "records"),
    [
        ("a.csv", CODES, 1),
        ("felder.csv", "Feld;Bedeutung\nfacts;Text\nnote;Antwort\n", 1),
        ("set.names", "Donné par un hôpital.\n".encode("cp1252"), 1),
        ("metadata.json", '{"title": {"en": "Notes"}}', 1),
        ("metadata.csv", NOTES, 2),
    ],
)
def test_only_a_file_without_the_columns_is_a_code_book(archive, texts, name, content, records):
    table, counts = read_text(texts(archive({name: content, "z.csv": NOTES})))
    assert (table.height, counts["skipped_files"]) == (records, 2 - records)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"2023.csv": "text,reply\na,b\n", "z.csv": NOTES * 9}, r"2023\.csv: no column 'facts'"),
        ({"metadata.jsonl": '{"facts": "a", "note": "b"}\n{', "z.csv": NOTES}, "line 2"),
        ({"metadata.json": '[\n {\n "facts": "a",\n "note": "b"\n', "z.csv": NOTES}, "metadata"),
        ({"mapping.csv": CODES}, r"mapping\.csv: no column 'facts'"),
    ],
)
def test_data_that_does_not_fit_is_refused(archive, texts, members, cause):
    with pytest.raises(InputError, match=cause):
        read_text(texts(archive(members)))


def test_a_broken_file_without_a_header_is_refused_whatever_its_name(archive, texts):
    members = {"attributes.csv": "a,b,c,d\na,b,c\n", "z.csv": "a,b,c\n"}
    with pytest.raises(InputError, match=r"attributes\.csv"):
        read_text(texts(archive(members), columns=["facts", "note", "third"]))
