import os

import pytest

from dplib import files
from tests.support.stages import contents


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_replaced_whole_and_only_a_live_writers_work_stays_beside_it(
    can_exchange, tmp_path, monkeypatch
):
    if not can_exchange:
        monkeypatch.setattr(files, "_exchange", lambda *_: False)
    files.replace_folder(tmp_path / "main", {"old": b"1", "both": b"1"})
    files.write_file(tmp_path / ".main.0badf00d.partial" / "left by a kill", b"")
    os.utime(tmp_path / ".main.0badf00d.partial", (0, 0))
    files.write_file(tmp_path / ".main.600df00d.partial" / "being written", b"")
    files.replace_folder(tmp_path / "main", {"both": b"2"})
    assert contents(tmp_path) == {"main/both": b"2", ".main.600df00d.partial/being written": b""}
