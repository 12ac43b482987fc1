import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("dplib.cli", "torch polars numpy pydantic"),
        (
            "tasks.plan, tasks.fingerprint, tasks.diagnose, dplib.workspace.paths",
            "torch polars mlflow",
        ),
        ("dplib.privacy.accountants", "torch opacus scipy.signal"),
        ("dplib.privacy.accountants.prv, tasks.report", "torch opacus"),
        ("dplib.training.checkpoints, dplib.fitting", "polars pandera transformers opacus"),
    ],
)
def test_light_parts_load_without_the_heavy_libraries(modules, heavy):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(loaded) & set(heavy.split())
