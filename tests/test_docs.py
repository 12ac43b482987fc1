import re
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from dplib.params.federated import Federated
from dplib.params.loading import AnyExperiment
from dplib.params.series import PaperModel

ROOT = Path(__file__).parents[1]


def keys(model, prefix=""):
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel) and name != "pretraining":  # which has one row
            yield from keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name
            if name == "federated":  # a block that is off by default
                yield from keys(Federated, "federated.")


def test_the_manual_lists_every_key_of_an_experiment_and_no_other():
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/params.md").read_text(), re.MULTILINE)
    known = {key for kind in get_args(AnyExperiment) for key in keys(kind)}
    known |= {*keys(PaperModel, "model.")}
    assert {*re.findall("`(.*?)`", " ".join(first_cells))} == known
