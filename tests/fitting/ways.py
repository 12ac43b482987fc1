"""The two ways to train on a data set from Python, behind one call."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import dplib

WIDTH = 5


def by_fit(model, loss_fn, data, optimizer=None, after_step=None, **settings):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    watching = {"callback": lambda _: after_step(), "callback_every": 1} if after_step else {}
    return dplib.fit(
        model, loss_fn, data, optimizer=optimizer, progress=False, **watching | settings
    )


def by_loop(model, loss_fn, data, optimizer=None, after_step=None, **settings):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    loop = dplib.PrivateLoop(model, loss_fn, data, **settings)
    for _ in range(loop.steps // len(loop)):
        for batch in loop:
            optimizer.zero_grad()
            loop.backward(batch)
            optimizer.step()
            if after_step:
                after_step()
    return loop.release()


WAYS = {"fit": by_fit, "loop": by_loop}


def sequences(count, longest=20):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, longest, (count,), generator=generator)
    return [torch.randn(length, WIDTH, generator=generator) for length in lengths]


def pad_to_longest(items):
    return pad_sequence(items, batch_first=True), torch.tensor([len(each) for each in items])


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, 1))


def masked(model, batch):
    x, lengths = batch
    inside = torch.arange(x.shape[1]) < lengths[:, None]
    return ((model(x)[..., 0] - 1).square() * inside).sum(1) / lengths


def unmasked(model, batch):
    return (model(batch[0])[..., 0] - 1).square().mean(1)
