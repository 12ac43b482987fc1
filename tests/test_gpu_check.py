"""A part of the GPU check that fails or hangs loses no other part."""

import os

import psutil

from benchmarks.gpu_check import Part, run_all

TABLE = "print('| Model | Ratio |\\n|---|---|\\n| {} | 1.2 |', flush=True)"
HANGS = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(600)"])
print(child.pid, flush=True)
time.sleep(600)
"""


def test_every_part_is_reported_and_one_that_hangs_is_ended_with_its_children(tmp_path):
    parts = [
        Part("broken", ["-Sc", TABLE.format("first") + "; 1 / 0"], 1),
        Part("hanging", ["-Sc", HANGS], 1),
        Part("sound", ["-Sc", TABLE.format("last")], 60),
    ]
    output = tmp_path / "new/check.md"
    outcomes = run_all(parts, "a test's machine", output, 63, dict(os.environ))

    assert [each.failure for each in outcomes] == ["**failed**", "**ran out of time**", None]
    page = output.read_text()
    assert "| Model | Ratio |\n|---|---|\n| first | 1.2 |\n| last | 1.2 |\n" in page
    assert "ZeroDivisionError" in page
    children = [p for p in psutil.process_iter() if p.pid == int(outcomes[1].printed)]
    psutil.wait_procs(children, timeout=0.5)
    assert not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in children)
