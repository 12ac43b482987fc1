import json
from hashlib import sha256

import dp_accounting
import pytest

from dplib.privacy.statement import UNCONFIRMED

STEPS = ["--sample-rate", 0.01, "--steps", 1000, "--delta", 1e-5]


def restate(release, change):
    statement = json.loads((release / "statement.json").read_text())
    change(statement)
    (release / "statement.json").write_text(json.dumps(statement))


def test_epsilon_and_its_inverse(dplib):
    spent = json.loads(dplib("epsilon", *STEPS, "--noise-multiplier", 1, "--json"))["epsilon"]
    assert 1.8282 <= spent <= 1.8482
    needed = json.loads(dplib("epsilon", *STEPS, "--epsilon", spent, "--json"))["noise_multiplier"]
    assert needed == pytest.approx(1, abs=0.003)
    assert "no meaningful guarantee" in dplib("epsilon", *STEPS, "--noise-multiplier", 0.05)
    assert "either" in dplib("epsilon", *STEPS, fails=True)
    assert "nan" in dplib("epsilon", *STEPS, "--noise-multiplier", "nan", fails=True)


def test_a_stranger_can_recompute_a_statement_with_other_tools(release, dplib):
    statement = json.loads((release / "statement.json").read_text())
    [each] = statement["mechanisms"]
    noise = dp_accounting.GaussianDpEvent(each["noise_multiplier"])
    accountant = dp_accounting.pld.PLDAccountant()
    accountant.compose(
        dp_accounting.PoissonSampledDpEvent(each["sample_rate"], noise), each["steps"]
    )
    assert 0 <= statement["epsilon"] - accountant.get_epsilon(statement["delta"]) <= 0.02
    others = [path for path in release.iterdir() if path.name != "statement.json"]
    assert statement["files"] == {p.name: sha256(p.read_bytes()).hexdigest() for p in others}
    assert f"epsilon {statement['epsilon']:g}" in dplib("verify", release, cwd=release.parent)


def test_verify_warns_of_settings_that_were_not_confirmed_as_public(release, dplib):
    assert "Warning" not in dplib("verify", release)
    restate(release, lambda statement: statement["not_covered"].append(f"{UNCONFIRMED} (classes)"))
    assert "nobody has confirmed as public" in dplib("verify", release)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "README.md"])
def test_verify_refuses_an_altered_or_missing_file(release, dplib, name):
    (release / name).write_bytes((release / name).read_bytes() + b" ")
    assert f"{name!r} was altered" in dplib("verify", release, fails=True)
    (release / name).unlink()
    assert f"{name!r} is missing" in dplib("verify", release, fails=True)


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "folder/data.csv"])
def test_verify_refuses_an_added_file(release, dplib, name):
    (release / name).parent.mkdir(exist_ok=True)
    (release / name).touch()
    assert "was added" in dplib("verify", release, fails=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(epsilon=s["epsilon"] - 0.01), "understated"),
        (lambda s: s.update(delta=1e-8), "understated"),
        (lambda s: s["mechanisms"][0].update(steps=7), "understated"),
        (lambda s: s["mechanisms"].append({"kind": "laplace", "epsilon": 0.1}), "understated"),
        (lambda s: s["mechanisms"].append({"kind": "magic"}), "mechanisms"),
        (lambda s: s["mechanisms"][0].update(noise_multiplier=0), "noise_multiplier"),
        (lambda s: s.update(mechanisms=[]), "mechanisms"),
        (lambda s: s.update(epsilon=float("nan")), "epsilon"),
        (lambda s: s["files"].pop("model.safetensors"), "no hash for model.safetensors"),
        (lambda s: s.update(unit="person"), "another epsilon, delta or unit"),
        (lambda s: s["mechanisms"][0].update(sampling="shuffle"), "sampling"),
        (lambda s: s["files"].update({"readings.csv": "0"}), "was added"),
        (lambda s: s.update(format_version=-1), "damaged"),
        (lambda s: s.update(format_version=99), "newer dplib"),
        (lambda s: s.clear(), "damaged"),
    ],
)
def test_verify_refuses_a_false_statement(release, dplib, change, message):
    restate(release, change)
    assert message in dplib("verify", release, fails=True)


def test_verify_refuses_a_statement_that_people_and_programs_would_read_differently(release, dplib):
    statement = release / "statement.json"
    statement.write_text(statement.read_text().replace("{", '{"epsilon": 0.1,', 1))
    assert "damaged" in dplib("verify", release, fails=True)


def test_audit_reports_each_clipping_style_beside_the_claim(dplib):
    audits = json.loads(dplib("audit", "--canaries", 100, "--epsilon", 8, "--json"))["audits"]
    assert [each["clipping"] for each in audits] == ["flat", "per_matrix", "automatic"]
    assert "flat: inconclusive. Claimed epsilon" in dplib(
        "audit", "--canaries", 100, "--epsilon", 8
    )
    assert "did you mean 'flat'" in dplib("audit", "--clipping", "flatt", fails=True)
