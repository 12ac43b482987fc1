"""`replace_batch_norm` makes a model trainable, and keeps all else about it."""

import pytest
import torch
from opacus.validators import ModuleValidator
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import dplib


def convolutional():
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Conv2d(48, 6, 1), nn.BatchNorm2d(6))
    return nn.Sequential(nn.Conv2d(1, 48, 2), nn.BatchNorm2d(48), nn.Tanh(), inner)


def loss_fn(model, batch):
    return (model(batch["x"]) - 1).abs()


def test_a_refused_model_is_then_clipped_and_computes_what_opacus_would():
    model, batch = convolutional(), {"x": torch.randn(4, 1, 4, 4)}
    with pytest.raises(dplib.InputError, match=r"dplib\.replace_batch_norm"):
        dplib.clipped_sum(model, loss_fn, batch)
    assert dplib.replace_batch_norm(model) is model
    assert_close(model(batch["x"]), ModuleValidator.fix(convolutional())(batch["x"]))
    assert dplib.clipped_sum(model, loss_fn, batch)["1.weight"].any()


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.SyncBatchNorm])
@pytest.mark.parametrize("rows", [1, 5])
def test_flat_features_are_normalised_together_and_not_erased(kind, rows):
    x = torch.randn(rows, 32, generator=torch.Generator().manual_seed(0))
    assert_close(
        dplib.replace_batch_norm(kind(32, affine=rows > 1))(x), functional.layer_norm(x, [32])
    )


def test_too_few_flat_features_get_a_warning():
    with pytest.warns(UserWarning, match="Identity"):
        dplib.replace_batch_norm(nn.BatchNorm1d(2))


def test_a_shared_layer_stays_shared_and_an_earlier_optimiser_still_trains_it():
    norm = nn.BatchNorm1d(4, eps=0.01, dtype=torch.float64).eval()
    norm.bias.requires_grad_(False)
    model = nn.Sequential(norm, nn.Sequential(norm), norm)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    dplib.replace_batch_norm(model)
    new = model[0]
    assert new is model[1][0] is model[2]
    assert (type(new), new.eps, new.training) == (nn.GroupNorm, 0.01, False)
    assert (new.weight.dtype, new.bias.requires_grad) == (torch.float64, False)
    model(torch.arange(8.0).double().reshape(2, 4))[:, 0].sum().backward()
    optimizer.step()
    assert new.weight[0] != 1


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize(
    ("layer", "remedy"), [(WithActivation(4), "yourself"), (nn.LazyBatchNorm2d(), "made-up rows")]
)
def test_a_layer_that_cannot_be_replaced_leaves_the_model_as_it_was(layer, remedy):
    model = nn.Sequential(nn.BatchNorm2d(4), layer)
    with pytest.raises(dplib.InputError, match=remedy):
        dplib.replace_batch_norm(model)
    assert type(model[0]) is nn.BatchNorm2d
