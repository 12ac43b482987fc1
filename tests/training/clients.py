"""A linear regression over clients, small enough to train hundreds of rounds in a test."""

import torch
from torch import nn

from dplib.params.training import Federated, Privacy, Runtime, Training
from dplib.privacy.stream import SecretStream
from dplib.training.objective import Objective, TensorRecords
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer

RULES = ["fixed", "dp_lac", "dp_clac", "quantile", "dynamic", "automatic"]
WIDTH, ROWS = 6, 3


def squared_error(model, batch):
    return (model(batch["x"])[:, 0] - batch["y"]) ** 2


def rows_of(clients, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(clients * ROWS, WIDTH, generator=generator).double()
    y = x.mean(1) + 0.3 * torch.randn(len(x), generator=generator)
    return {"x": x, "y": y}, torch.arange(len(x)) // ROWS


def zero_model():
    model = nn.Linear(WIDTH, 1).double()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def trainer_of(
    data, units, *, population, privacy, federated=None, key=b"test", model=None, **keys
):
    """`federated` is None for a central training, and `privacy` for none."""
    clients = None if federated is None else Federated(**federated)
    training = Training(**{"optimizer": "sgd"} | keys).serving(clients)
    privacy = privacy and Privacy(**{"delta": 1e-5} | privacy)
    plan = plan_training(privacy, training, population, clients, has_public=True)
    objective = Objective(model or zero_model(), squared_error, TensorRecords(data, units))
    public = TensorRecords(rows_of(20, seed=9)[0], None)
    return Trainer(objective, plan, Runtime(device="cpu"), SecretStream(key), public)


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()
