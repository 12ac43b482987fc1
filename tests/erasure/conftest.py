import json

import pytest

from tests.erasure.workspaces import HOMES


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Make the current folder a workspace without DVC, from its files and its data sets' keys."""
    (tmp_path / "study").mkdir()
    monkeypatch.chdir(tmp_path / "study")

    def lay_out(files, base=HOMES, others=(), **keys):
        for name, content in files.items():
            (file := tmp_path / "study" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        first = {"path": next(iter(files), None)}
        workload = "diffusion" if base["kind"] == "series" else "classification"
        main = {"dataset": "main", "workload": workload, "privacy": {"epsilon": 3, "delta": 1e-6}}
        main |= {"model": {"pretrained": "never-loaded"}} if base["kind"] == "text" else {}
        own = {key: value for key, value in (base | first | keys).items() if value is not None}
        params = {"datasets": {"main": own, **dict(others)}, "experiments": {"main": main}}
        (tmp_path / "study/params.yaml").write_text(json.dumps(params))
        return tmp_path / "study"

    return lay_out
