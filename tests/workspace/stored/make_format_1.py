"""Make format-1.tar.xz, a tiny workspace on generated data, and format-1.json, what it answers.

Run it with dplib at commit 95913c4, from the root of that checkout, with a new folder to work in:

    python -m tests.workspace.stored.make_format_1 FOLDER

The noise is secret, so each run gives other weights and ids.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from dplib.data.notes import simulate_notes
from dplib.data.simulator import simulate_load
from PIL import Image
from ruamel.yaml import YAML

from tests.workloads import OWN_MODEL, QUICK, WORKLOADS, write_csv

HERE = Path(__file__).resolve().parent
LEFT_OUT = {".git", "__pycache__", ".dvc/tmp", "out/cache", "out/report/index.html"}
LEFT_OUT |= {"mlflow.db", "mlflow.db.lock", "mlruns"}
# Each workload's data set, and the command that uses its release.
USES = {
    "diffusion": ("meters", "forecast inputs/meters.csv --horizon 4h --samples 19"),
    "own-model": ("feeders", f"forecast inputs/meters.csv --horizon 4h --workload {OWN_MODEL}"),
    "synthesis": ("homes", "synthesize --units 1 --weeks 1 --seed 0"),
    "generation": ("notes", "generate inputs/notes.csv"),
    "classification": ("urgency", "predict inputs/notes.csv"),
    "images": ("pictures", "predict inputs/pictures"),
    "table": ("visits", "predict inputs/visits.csv"),
    "federated": ("clinics", "predict inputs/visits.csv"),
}
# A linear model starts at zero, and the noise is given, so it resumes on any CPU.
UNFINISHED = {
    "dataset": "clinics",
    "workload": "classification",
    "model": {"name": "linear"},
    "privacy": QUICK["privacy"],
    "training": {"steps": 450, "batch_size": 2},
    "evaluation": WORKLOADS["table"].experiment["evaluation"],
}


def meters(path, seed, units=40, days=10):
    load = simulate_load(units, days, timedelta(hours=1), seed)
    rows = (
        [f"{path.stem}-{unit}", str(datetime(2024, 1, 1) + timedelta(hours=step)), f"{kwh:.1f}"]
        for (unit, step), kwh in np.ndenumerate(load)
    )
    write_csv(path, rows)


def notes(path, seed, units=40):
    write_csv(path, simulate_notes(units, seed, f"{path.stem}-"), "author,facts,note,urgency")


def visits(path, seed, units=40):
    rows = (
        [f"{path.stem}-{n // 2}", f"{dose:.3f}", "ab"[int(ward > 0.5)], ["low", "high"][dose > 0.5]]
        for n, (dose, ward) in enumerate(
            np.random.default_rng(seed).random((2 * units, 2)).tolist()
        )
    )
    write_csv(path, rows, "patient,dose,ward,label")


def pictures(folder, seed, count):
    folder.mkdir()
    for n, pixels in enumerate(np.random.default_rng(seed).integers(0, 256, (count, 4, 4), "u1")):
        Image.fromarray(pixels).save(folder / f"{n}.png")


def write_data(data, inputs):
    meters(data / "meters.csv", 1)
    meters(data / "feeders.csv", 2)
    meters(data / "homes.csv", 3, days=14)
    notes(data / "notes.csv", 4)
    notes(data / "urgency.csv", 5)
    visits(data / "visits.csv", 6)
    visits(data / "clinics.csv", 7)
    pictures(data / "pictures", 8, count=40)
    labels = ([f"{n}.png", f"pictures-{n}", ["low", "high"][n % 2]] for n in range(40))
    write_csv(data / "pictures.csv", labels, "file,patient,label")
    meters(inputs / "meters.csv", 9, units=1)
    notes(inputs / "notes.csv", 10, units=2)
    visits(inputs / "visits.csv", 11, units=2)
    pictures(inputs / "pictures", 12, count=3)


def settings():
    datasets, experiments = {}, {}
    for name, (dataset, _) in USES.items():
        case = WORKLOADS.get(name, WORKLOADS["table"])
        key = "labels" if name == "images" else "path"
        datasets[dataset] = case.dataset | {key: f"data/{dataset}.csv"}
        experiments[name] = QUICK | case.experiment | {"dataset": dataset}
    datasets["visits"]["budget"] = {"epsilon": 10, "delta": 1e-5}
    datasets["homes"]["budget"] = {"epsilon": 100, "delta": 1e-4, "renyi_order": 4}
    experiments["table"]["privacy"] = {"epsilon": 3, "delta": 1e-6}
    experiments["diffusion"]["model"] = {"width": 4, "condition_width": 4, "step_width": 4}
    experiments["diffusion"]["release"] = {"metrics_epsilon": 1}
    experiments["own-model"]["repeats"] = 2
    experiments["federated"] |= {"model": {"name": "linear"}, "federated": {}}
    experiments["twin"] = {"extends": "images", "privacy": "none"}
    # Through JSON, so that the YAML has no anchors.
    return json.loads(json.dumps({"datasets": datasets, "experiments": experiments}))


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_params(params):
    YAML().dump(params, Path("params.yaml"))


def kill_after_a_checkpoint():
    process = subprocess.Popen(["dvc", "repro", "train@unfinished"], start_new_session=True)
    while not any(Path(".dplib/checkpoints").glob("*/[!.]*.safetensors")):
        assert process.poll() is None
        time.sleep(0.02)
    time.sleep(0.2)  # for the ledger to name it
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert not Path("out/train/unfinished").exists(), "it finished; give it more steps"


def use(name):
    command, *rest = USES[name][1].split()
    arguments, output, answers = [command, f"release/{name}", *rest], Path("../answer.csv"), set()
    for _ in range(2):
        run("dplib", *arguments, "-o", output)
        answers.add(output.read_bytes())
        output.unlink()
    [answer] = answers
    lines = answer.decode().removesuffix("\n").split("\n")
    return {"arguments": arguments, "lines": len(lines), "head": lines[:13]}


def run_id(name):
    return json.loads(Path("out/train", name, "run.json").read_text())["id"]


def neutral(entry):
    if entry.name in LEFT_OUT or Path(entry.name).name in LEFT_OUT:
        return None
    mode = 0o755 if entry.isdir() else 0o644
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=1704067200, mode=mode, deep=False)


def pack():
    with tarfile.open(HERE / "format-1.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=neutral)


def main(folder):
    run("dplib", "init", folder / "workspace")
    os.chdir(folder / "workspace")
    for samples in ("data", ".dvc/cache"):
        shutil.rmtree(samples)
    write_data(Path("data"), Path("inputs"))
    shutil.copy(*WORKLOADS["own-model"].code, ".")
    run("dvc", "add", "data")

    params = settings()
    params["experiments"]["table"]["seed"] = 1
    write_params(params)
    run("dvc", "repro", "release@table")
    earlier = {"table": {"settings": {"seed": 1}, "id": run_id("table")}}
    params = settings()
    write_params(params)
    run("dvc", "repro")
    ids = {name: run_id(name) for name in params["experiments"]}
    params["experiments"]["unfinished"] = UNFINISHED
    write_params(params)
    kill_after_a_checkpoint()
    [ids["unfinished"]] = (path.parent.name for path in Path(".dplib/checkpoints").glob("*/*"))

    budget = json.loads(run("dplib", "budget", "--json"))
    del budget["ledger"]
    releases = {name: use(name) for name in USES}
    facts = {"ids": ids, "earlier": earlier, "releases": releases, "budget": budget}
    (HERE / "format-1.json").write_text(json.dumps(facts, indent=1) + "\n")
    pack()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
