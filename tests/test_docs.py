import re
from pathlib import Path

from pydantic import BaseModel

from dplib.params.experiments import Experiment

ROOT = Path(__file__).parents[1]


def keys(model, prefix=""):
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


def test_the_manual_lists_every_key_of_an_experiment_and_no_other():
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/params.md").read_text(), re.MULTILINE)
    assert sorted(re.findall("`(.*?)`", " ".join(first_cells))) == sorted(keys(Experiment))
