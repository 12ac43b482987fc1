"""A release holds the model's buffers, so no pass of the caller's may leave a trace in them."""

import copy

import pytest
import torch
from torch import nn

from dplib.errors import InputError
from tests.fitting.ways import WAYS, WIDTH, by_fit, network
from tests.privacy.clipping.test_spectral import every_norm

every_way = pytest.mark.parametrize("train", WAYS.values(), ids=WAYS)
DATA = {"x": torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(0))}
# One batch in three is empty.
SETTINGS = {"population": 12, "batch_size": 1, "steps": 8, "noise_multiplier": 1.0, "delta": 1e-5}


def loss_fn(model, batch):
    return model(batch["x"]).square()


def normalised(norm):
    model = network()
    norm(model[0])
    return model


def vectors(model):
    return torch.cat(list(model.buffers()))


@every_way
@every_norm
def test_spectral_vectors_take_one_iteration_a_step_whatever_passes_the_caller_makes(train, norm):
    model, follower = normalised(norm), normalised(norm)

    def follow():
        """Torch iterates once at the weights that the step began with."""
        follower(DATA["x"])
        torch.testing.assert_close(vectors(model), vectors(follower))
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(model.parameters()).detach(), follower.parameters()
        )
        model(DATA["x"])

    train(model, loss_fn, DATA, None, follow, **SETTINGS)
    torch.testing.assert_close(vectors(model), vectors(follower))
    model(DATA["x"])
    assert not torch.allclose(vectors(model), vectors(follower))  # it iterates by itself again


@every_way
def test_a_copy_from_the_middle_of_a_training_iterates_by_itself(train):
    model, copies = normalised(nn.utils.parametrizations.spectral_norm), []
    train(model, loss_fn, DATA, None, lambda: copies.append(copy.deepcopy(model)), **SETTINGS)
    before = vectors(copies[0])
    copies[0](DATA["x"])
    assert not torch.allclose(vectors(copies[0]), before)


@every_way
@pytest.mark.parametrize("name", ["weight_u", "running_v"])
def test_a_buffer_that_is_only_named_like_a_spectral_vector_is_guarded(train, name):
    model = network()
    model[0].register_buffer(name, buffer := torch.zeros(WIDTH))
    with pytest.raises(InputError, match=f"'0.{name}' changed between the private steps"):
        train(model, loss_fn, DATA, None, lambda: buffer.add_(DATA["x"][0]), **SETTINGS)
    assert not buffer.any()


@every_norm
def test_a_checkpoint_gives_the_spectral_vectors_back(norm, tmp_path):
    first, again = normalised(norm), normalised(norm)
    by_fit(first, loss_fn, DATA, checkpoint=tmp_path, **SETTINGS)
    assert not torch.allclose(vectors(again), vectors(first))
    with pytest.warns(match="holds a finished training"):
        by_fit(again, loss_fn, DATA, checkpoint=tmp_path, **SETTINGS)
    assert torch.equal(vectors(again), vectors(first))
