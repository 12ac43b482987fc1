"""Federated rounds against plain FedAvg with torch's own SGD, and the split into clients."""

import warnings
from copy import deepcopy

import numpy as np
import pytest
import torch

import dplib
from dplib.params.training import Federated
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.training.federated import SimulatedClients, _minibatches
from dplib.training.objective import TensorRecords
from tests.training.clients import ROWS, rows_of, squared_error, trainer_of, weights_of, zero_model


def federated_averaging(data, clients, rounds, local_steps, rate, clip_norm):
    server = zero_model()
    for _ in range(rounds):
        total = 0
        for client in range(clients):
            model, own = deepcopy(server), {key: x.split(ROWS)[client] for key, x in data.items()}
            optimizer = torch.optim.SGD(model.parameters(), rate)
            for _ in range(local_steps):
                optimizer.zero_grad()
                squared_error(model, own).mean().backward()
                optimizer.step()
            update = weights_of(model) - weights_of(server)
            total += update * min(1, clip_norm / update.norm())
        torch.nn.utils.vector_to_parameters(
            weights_of(server) + total / clients, server.parameters()
        )
    return weights_of(server)


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(
    ("local", "steps"),
    [({}, 1), ({"local_batch_size": 50}, 1), ({"local_steps": 4}, 4), ({"local_epochs": 3}, 3)],
)
def test_rounds_are_federated_averaging_of_clipped_updates(local, steps, private):
    data, units = rows_of(12)
    settings = {"population": 12, "batch_size": 12, "steps": 5, "clip_norm": 0.1}
    privacy = {"noise_multiplier": 0.001} if private else None
    local = local | {"local_learning_rate": 0.07}
    trainer = trainer_of(data, units, privacy=privacy, federated=local, **settings)
    trainer.run()
    expected = federated_averaging(data, 12, 5, steps, 0.07, 0.1 if private else np.inf)
    assert (weights_of(trainer.model) - expected).norm() < (2e-4 if private else 1e-12)


def test_one_step_clients_are_one_pass_of_the_model():
    trainer = trainer_of(*rows_of(30), population=30, batch_size=30, privacy=None, federated={})
    passes = []
    trainer.model.register_forward_hook(lambda model, inputs, output: passes.append(len(output)))
    trainer.step()
    assert passes == [60, 30 * ROWS]  # the public rows, then all the clients'


def test_a_local_epoch_sees_each_row_once_in_a_new_order():
    batches = _minibatches(7, 3, SecretStream(b"test"))
    epochs = [torch.cat([next(batches) for _ in range(3)]).tolist() for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [*range(7)]
    assert epochs[0] != epochs[1]


def dealt(records, labels, **settings):
    """Each record's client, or -1."""
    tensors = TensorRecords({"record": records}, records)
    clients = SimulatedClients(tensors, labels, Federated(**settings), seed=0)
    everyone = np.arange(len(clients.unit_ids))
    batch, units = clients.rows(everyone, UnitDraws(SecretStream(b"test"), clients.unit_ids))
    owners = np.full(int(records.max()) + 1, -1)
    owners[batch["record"]] = clients.unit_ids[units]
    return owners[records]


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_the_clients_mixes_of_classes_are_dirichlet(alpha):
    records = torch.arange(100_000)
    labels = records.numpy() % 2
    owners = dealt(records, labels, clients=500, dirichlet_alpha=alpha)
    sizes = np.bincount(owners)
    assert 140 < sizes.min() <= sizes.max() < 260
    shares = np.bincount(owners, labels) / sizes
    assert shares.var() == pytest.approx(1 / (4 * (2 * alpha + 1)) + 0.001, rel=0.2)


def test_no_record_changes_the_client_of_another_and_a_cap_is_kept():
    records = torch.arange(2000)
    owners = dealt(records, None, clients=40)
    assert (dealt(records[::3], None, clients=40) == owners[::3]).all()
    capped = dealt(records, None, clients=40, records_per_client=4)
    assert (capped == owners)[capped >= 0].all()
    assert (np.bincount(capped[capped >= 0]) == np.bincount(owners).clip(max=4)).all()


def fit(**keys):
    data, units = rows_of(400)
    settings = {"population": 400, "noise_multiplier": 1, "delta": 1e-5, "batch_size": 100}
    settings |= {"units": units, "steps": 20, "progress": False}
    keys = {key: value(data) if callable(value) else value for key, value in keys.items()}
    return dplib.fit(zero_model(), squared_error, data, **settings | keys)


def test_fit_trains_clients_and_its_statement_trusts_the_server(tmp_path):
    public = rows_of(50, seed=1)[0]
    release = fit(federated={"local_steps": 2}, optimizer="sgd", public_data=public)
    assert squared_error(release.model, rows_of(500, seed=2)[0]).mean() < 0.11  # 0.09 is noise
    release.save(tmp_path)
    _, statement = dplib.load(tmp_path, zero_model())
    assert (statement.threshold_rule, statement.federation.server) == ("dp_lac", "trusted")
    assert [(each.steps, each.clip_norm) for each in statement.mechanisms] == [(21, None)]
    assert "server, which is trusted" in (tmp_path / "README.md").read_text()


def test_without_public_records_auto_pays_for_the_loss():
    statement = fit(clip_norm="auto").statement
    assert (statement.threshold_rule, statement.mechanisms[0].steps) == ("dp_clac", 22)
    assert statement.federation is None


@pytest.mark.parametrize(
    "public",
    [
        None,
        lambda data: {
            key: values[torch.randperm(len(values), generator=torch.manual_seed(0))[:9]]
            for key, values in data.items()
        },
    ],
)
def test_dp_lac_refuses_a_validation_set_that_is_not_public(public):
    with pytest.raises(dplib.InputError, match=r"declared public.*dp_clac"):
        fit(clip_norm="auto", threshold="dp_lac", public_data=public)


class Wary(torch.nn.Module):
    """It keeps the last rows that it saw, and its loss refuses a scale that has overflowed."""

    def __init__(self):
        super().__init__()
        self.log_scale, self.seen, self.found = torch.nn.Parameter(torch.zeros(1)), None, []

    def loss(self, batch):
        self.found.append(self.seen)
        self.seen = batch["y"]
        return -torch.distributions.Normal(0, self.log_scale.exp()).log_prob(batch["y"])


@pytest.mark.parametrize("federated", [None, {"local_steps": 3, "local_learning_rate": 0.01}])
def test_a_client_that_breaks_the_loss_counts_as_zero_and_leaves_nothing_behind(federated):
    y = torch.randn(60, generator=torch.manual_seed(0))
    y[0] = 1e4
    settings = {"population": 60, "batch_size": 60, "steps": 1, "clip_norm": "auto"}
    settings |= {"noise_multiplier": 1, "delta": 1e-5, "progress": False, "threshold": "fixed"}
    settings |= {"learning_rate": 1e3} if federated is None else {"federated": federated}
    model = Wary()
    with warnings.catch_warnings(action="ignore"):
        dplib.fit(model, Wary.loss, {"y": y}, **settings)
    assert model.log_scale.isfinite()
    assert len(model.found) > 60
    assert not any(torch.isin(each, y).any() for each in model.found if each is not None)


@pytest.mark.parametrize("local", [{"local_steps": 3}, {"local_epochs": 2, "local_batch_size": 2}])
def test_a_client_reports_the_loss_of_the_model_that_it_received(local):
    data, units = rows_of(5)
    trainer = trainer_of(data, units, population=5, batch_size=5, privacy=None, federated=local)
    trainer.step()
    assert torch.allclose(trainer.history.columns()["loss"], data["y"].square().view(5, -1).mean(1))
