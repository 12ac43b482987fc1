"""What the registry of kinds and `dplib init` promise to a new kind or workload."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from dplib.data.kinds import KINDS, settings_class
from dplib.data.proposal.draft import Draft
from dplib.errors import InputError
from dplib.registry import workloads_for
from dplib.workspace import proposal


def test_an_unknown_kind_is_refused_with_the_nearest_one():
    with pytest.raises(InputError, match=r"no kind 'tables'.*table"):
        settings_class("tables")


def test_the_settings_of_every_kind_load_without_torch_or_polars():
    code = (
        "import sys; from dplib.data.kinds import KINDS, settings_class;"
        "print(len([*map(settings_class, KINDS)]), *{'torch', 'polars'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{len(KINDS)}\n"


def test_init_asks_about_the_remedies_of_an_error_whatever_its_wording():
    asked = []
    draft = Draft("x.csv", {}, lambda question, choices: asked.append(choices) or "comma")

    def read():
        if not draft.get("decimal"):
            raise InputError("Set `quoted: true`.", {"decimal": ["point", "comma"]})
        return draft.get("decimal")

    assert draft.reading(read) == "comma"
    assert asked == [["point", "comma"]]


@pytest.mark.parametrize(("label", "expected"), [("dose", "dosing"), ("ward", "classification")])
def test_a_new_workload_is_proposed_where_its_own_module_says_that_it_suits(
    label, expected, tmp_path, monkeypatch
):
    (tmp_path / "dosing").mkdir()
    (tmp_path / "dosing/propose.py").write_text(
        "def suits(draft): return draft.get('label') == 'dose'\ndef propose(draft): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    spec = SimpleNamespace(name="dosing", package="dosing")
    monkeypatch.setattr(proposal, "workloads_for", lambda kind: [spec, *workloads_for(kind)])
    rows = "".join(f"{20 + n * 7 % 50},{n % 3},{'ab'[n % 2]}\n" for n in range(90))
    (file := tmp_path / "visits.csv").write_text(f"age,dose,ward\n{rows}")
    assert proposal.propose(str(file), {"label": label}).experiment["workload"].value == expected
