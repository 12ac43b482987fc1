"""Every workload through every stage: what is released, and that no id or value gets out."""

import pytest

from dplib.errors import InputError
from dplib.release.folder import verify
from tests.support import stages
from tests.support.workloads import MARKER_ID, MARKER_VALUE, WORKLOADS

TOKENIZER = {"tokenizer.json", "tokenizer_config.json"}
OWN_FILES = {
    "generation": {"generation_config.json", *TOKENIZER},
    "classification": {"head.safetensors", *TOKENIZER},
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_no_id_or_value_leaves_a_good_run_or_a_refused_one(name, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("dplib.workloads.synthesis.network.CROWD", 40)  # of which 10 are scored
    case = WORKLOADS[name]
    stages.run(stages.lay_out(tmp_path, case), "train", "diagnose", "evaluate", "release", "report")
    verify(tmp_path / "release/main")
    expected = {"README.md", "config.json", "model.safetensors", "statement.json"}
    assert {*stages.contents(tmp_path / "release/main")} == expected | OWN_FILES.get(name, set())

    case.spoil(tmp_path / "data/records.csv")
    with pytest.raises(InputError, match=r"data/records\.csv, line \d+") as refusal:
        stages.run(tmp_path, "ingest", name="records")
    written = {"what was printed": f"{capfd.readouterr()}{refusal.value}".encode()}
    written["mlflow.db"] = (tmp_path / "mlflow.db").read_bytes()
    for place in ("release", "mlruns", "out/report", ".dplib"):
        files = stages.contents(tmp_path / place)
        assert files, place
        written |= {f"{place}/{file}": content for file, content in files.items()}
    for marker in (MARKER_ID, MARKER_VALUE[:7]):
        assert marker in (tmp_path / "data/records.csv").read_text()
        assert [file for file, content in written.items() if marker.encode() in content] == []
