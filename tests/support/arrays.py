"""Workloads of images and tables, trained in this process on tables laid out as validated ones."""

import numpy as np
import polars as pl
import torch

from dplib.params.fields import parse
from dplib.params.loading import Params
from dplib.privacy.accounting import gaussian_mu
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.registry import workload_of
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from tests.support.stages import prepare, run


def settings_of(dataset, /, **keys):
    """The workload and the experiment of a public data set of these keys."""
    main = {"dataset": "records", "workload": "classification"}
    # A table's default model is that of a given epsilon.
    noise = {"epsilon": 8} if dataset["kind"] == "table" else {"noise_multiplier": 1.0}
    main |= {"privacy": noise | {"delta": 1e-5}} | keys
    given = {"datasets": {"records": dataset | {"public": True}}, "experiments": {"main": main}}
    params = parse(Params, given, "params.yaml")
    experiment = params.experiments["main"]
    return workload_of(params.datasets["records"], experiment), experiment


def side(labels, units=None, **columns):
    units = [f"record-{n}" for n in (range(len(labels)) if units is None else units)]
    return pl.DataFrame({"unit": units, "label": labels, **columns})


def trainer_of(workload, experiment, model, table):
    objective = workload.objective(model, table)
    plan = plan_training(experiment.privacy, experiment.training, len(objective.records.unit_ids))
    return Trainer(objective, plan, experiment.runtime, SecretStream(b"test"))


def train(workload, experiment, table, public=None):
    model = workload.build()
    workload.pretrain(model, public)
    trainer = trainer_of(workload, experiment, model, table)
    assert trainer.clipper.path == "fast", trainer.clipper.reason
    trainer.run()
    return model


def train_by_recipe(workload, experiment, table):
    """Train as the pipeline does: with the defaults for so many units, and paid statistics."""
    model, privacy = workload.build(), experiment.privacy
    units, mu = table["unit"].n_unique(), gaussian_mu(privacy.epsilon, privacy.delta)
    training = experiment.recipe(units, mu).fill(experiment.training, units, mu)
    plan = plan_training(privacy, training, units, statistics=workload.statistics())
    objective = workload.training_objective(model, table)
    trainer = Trainer(objective, plan, experiment.runtime, SecretStream(b"test"))
    assert trainer.clipper.path == "fast", trainer.clipper.reason
    trainer.run()
    return model


@torch.no_grad()
def hits(workload, model, table):
    return model(workload.inputs(table)).argmax(1).numpy() == table["label"].to_numpy()


def all_rows(records):
    """The rows of every unit, and the id of each row's unit."""
    draws = UnitDraws(SecretStream(b"test"), records.unit_ids)
    batch, units = records.rows(np.arange(len(records.unit_ids)), draws)
    return batch, torch.from_numpy(records.unit_ids)[units]


def released(folder, dataset, **keys):
    """Run the stages on the files in `folder`, and return the release's folder."""
    main = {"dataset": "records", "workload": "classification", "release": {"metrics_epsilon": 1}}
    main |= {"privacy": {"noise_multiplier": 2.0, "delta": 1e-5}, "training": {"steps": 5}}
    main |= {"evaluation": {"robustness": {"records": 4, "steps": 2}}, "class_counts": True}
    main |= ({"model": {"standardize": True}} if dataset["kind"] == "table" else {}) | keys
    (folder / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
    datasets = {"records": dataset | {"public": True}}
    prepare(folder, {"datasets": datasets, "experiments": {"main": main}})
    run(folder, "train", "evaluate", "release")
    return folder / "release" / "main"
