"""The obvious way to clip, written without the library but for its list of hidden matrices."""

import copy
import math

import torch

from dplib.privacy.clipping import hidden_matrices


def unit_gradients(model, loss_fn, batch, units=None):
    """For each unit in sorted order, its float64 gradients by name."""
    model = copy.deepcopy(model).double()
    batch = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
    rows = len(next(iter(batch.values())))
    units = torch.arange(rows) if units is None else units
    for unit in sorted(set(units.tolist())):
        model.zero_grad()
        loss_fn(model, {key: x[units == unit] for key, x in batch.items()}).mean().backward()
        yield {
            name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone()
            for name, p in model.named_parameters()
            if p.requires_grad
        }


def clip_and_sum(gradients, clip_norm, style="flat", hidden=()):
    total = {}
    for unit in gradients:
        norm = length(unit)
        rest = {name: gradient for name, gradient in unit.items() if name not in hidden}
        share, rest_norm = clip_norm / math.sqrt(len(hidden) + bool(rest)), length(rest)
        for name, gradient in unit.items():
            if style == "flat":
                factor = min(1, clip_norm / max(norm, 1e-300))
            elif style == "per_matrix":
                factor = min(1, share / max(rest_norm if name in rest else gradient.norm(), 1e-300))
            else:
                factor = clip_norm / (norm + 0.01)
            total[name] = total.get(name, 0) + factor * gradient
    return total


def reference_sum(model, loss_fn, batch, clip_norm=1.0, units=None, style="flat"):
    gradients = unit_gradients(model, loss_fn, batch, units)
    return clip_and_sum(gradients, clip_norm, style, hidden_matrices(model))


def length(gradients):
    return math.sqrt(sum(gradient.double().square().sum() for gradient in gradients.values()))


def distance(first, second):
    assert list(first) == list(second)
    return length({name: first[name].double() - second[name].double() for name in first})


def relative_error(computed, expected):
    return distance(computed, expected) / length(expected)


def without(batch, rows):
    keep = torch.ones(len(next(iter(batch.values()))), dtype=torch.bool)
    keep[rows] = False
    return {key: x[keep] for key, x in batch.items()}
