"""Stage-wise freezing and clipping without noise, against the sheet's steps taken one by one."""

import pytest
import torch
from torch import nn

from dplib.training.checkpoints import load_state_dict, state_dict
from tests.training.clients import ROWS, rows_of, squared_error, trainer_of, weights_of


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 1)).double()


def by_hand(data, which, steps, clip_norm, rate):
    model = network()
    live = torch.ones(len(weights_of(model)), dtype=torch.bool)
    for step in range(steps):
        weights = weights_of(model)
        if step and step % (steps // 4) == 0:
            ranked = sorted(live.nonzero()[:, 0].tolist(), key=lambda i: abs(weights[i]))
            live[(ranked if which == "smallest" else ranked[::-1])[: len(ranked) // 2]] = False
        total = 0
        for loss in squared_error(model, data).view(-1, ROWS).mean(1):
            pieces = torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)
            gradient = nn.utils.parameters_to_vector(pieces) * live
            total += gradient * min(1, clip_norm / gradient.norm())
        nn.utils.vector_to_parameters(weights - rate * total / 10, model.parameters())
    return weights_of(model)


@pytest.mark.parametrize("local", [None, {"local_learning_rate": 1, "local_batch_size": 9}])
@pytest.mark.parametrize("which", ["smallest", "largest"])
def test_frozen_coordinates_are_zeroed_before_clipping(which, local):
    data, units = rows_of(10)
    settings = {"population": 10, "batch_size": 10, "steps": 8, "federated": local}
    settings |= {"learning_rate": 0.5, "schedule": "constant", "momentum": 0, "ema": 0}
    settings |= {"clip_norm": 0.2, "keep_clipping": True, "freeze": which}
    trainer = trainer_of(data, units, privacy=None, model=network(), **settings)
    trainer.run()
    assert trainer.clipper.path == "fast"
    assert (weights_of(trainer.model) - by_hand(data, which, 8, 0.2, 0.5)).norm() < 1e-12


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "muon"])
def test_neither_noise_nor_momentum_nor_decay_moves_them_also_after_a_restart(optimizer):
    settings = {"population": 10, "batch_size": 5, "steps": 8, "optimizer": optimizer}
    settings |= {"privacy": {"noise_multiplier": 1}, "weight_decay": 0.1, "freeze": "smallest"}
    state, moved = None, []
    for _ in range(8):
        trainer = trainer_of(*rows_of(10), model=network(), **settings)
        if state:
            load_state_dict(trainer, state)
        before = weights_of(trainer.model)
        trainer.step()
        state = {name: each.clone() for name, each in state_dict(trainer).items()}
        moved.append(weights_of(trainer.model) != before)
    assert [int(each.sum()) for each in moved] == [321, 321, 161, 161, 81, 81, 41, 41]
    assert not (moved[-1] & ~moved[2]).any()
