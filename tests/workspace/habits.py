"""A small workspace, and the real commands that users run in it."""

import json
import os
import random
import shutil
import subprocess
from contextlib import chdir

from dplib.workspace.ledgers import named_ledger

BILLS = {
    "kind": "table",
    "path": "data/bills.csv",
    "unit": "customer",
    "numbers": {"age": [18, 100], "kwh": [0, 10000]},
    "label": "paid",
    "classes": ["late", "ontime"],
    "population": 200,
    "budget": {"epsilon": 7, "delta": 1e-5},
}
MAIN = {
    "dataset": "bills",
    "workload": "classification",
    "privacy": {"epsilon": 3, "delta": 1e-6},
    "training": {"steps": 2, "batch_size": 200},
    "evaluation": {
        "attack_records": 0,
        "robustness": {"records": 0},
        "fairness": {"gradient_units": 0},
    },
}


def write_bills(path, rows=200, seed=0):
    draw, lines = random.Random(seed), ["customer,age,kwh,paid"]
    for number in range(rows):
        age = draw.randint(18, 90)
        paid = "late" if age + draw.gauss(0, 8) < 50 else "ontime"
        lines.append(f"C{seed}{number:06},{age},{draw.uniform(100, 9000):.2f},{paid}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path


def configure(folder, bills=(), **experiments):
    """Each keyword is an experiment, by its keys that are not those of MAIN."""
    runs = {name: MAIN | keys for name, keys in (experiments or {"main": {}}).items()}
    params = {"datasets": {"bills": BILLS | dict(bills)}, "experiments": runs}
    (folder / "params.yaml").write_text(json.dumps(params))
    return params


def init(dplib, folder, file):
    flags = ["--unit", "customer", "--label", "paid", "--confirm"]
    dplib("init", folder, "--data", file, *flags)
    return folder


def shell(command, folder, fails=False, **env):
    done = subprocess.run(
        command, shell=True, cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    printed = done.stdout + done.stderr
    assert bool(done.returncode) == fails, printed
    assert "Traceback" not in printed, printed
    return printed


def paid(folder):
    """The id of every private run in the ledger, on any data."""
    with chdir(folder):
        return [each.id for each in named_ledger().charges() if each.cost.mechanisms]


def copy_study(top, user_home, tmp_path):
    """A test's own copy of the workspace and the home that a module has made under `top`."""
    shutil.copytree(top / "home", user_home)
    folder = shutil.copytree(top / "study", tmp_path / "study", symlinks=True)
    (folder / ".dplib/last-ledger").unlink()  # which names the first home
    return folder
