"""A compiled model is trained as it was written, and its release knows nothing of compiling."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import dplib
from dplib.privacy.clipping import Clipper, stand_in_like
from dplib.training.weights import load_weights, to_bytes

DATA = {"x": torch.randn(40, 3, generator=torch.Generator().manual_seed(0))}
SETTINGS = {"population": 40, "noise_multiplier": 2, "delta": 1e-4, "steps": 2, "batch_size": 10}


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(3, 4), nn.Tanh()), nn.Linear(4, 1))


def loss_fn(model, batch):
    return model(batch["x"]).square()


def compiled(form, backend):
    model = build()
    if form == "wrapped":
        return torch.compile(model, backend=backend)
    if form == "in place":
        model.compile(backend=backend)
    elif form == "a part":
        model[0] = torch.compile(model[0], backend=backend)
    else:
        model.forward = torch.compile(lambda x: model[1](model[0](x)), backend=backend)
    return model


@pytest.mark.parametrize("form", ["wrapped", "in place", "a part", "a function"])
def test_nothing_is_traced_and_the_release_loads_into_either_model(form, tmp_path):
    torch.compiler.reset()
    frames = torch._dynamo.utils.counters["frames"]["total"]
    model = compiled(form, "eager")
    clipper = Clipper(model, loss_fn, stand_in_like(DATA), clip_norm=1.0)
    assert clipper.path == "fast"
    expected = dplib.clipped_sum(build(), loss_fn, DATA)
    assert_close([*clipper(DATA).gradients.values()], [*expected.values()])
    dplib.fit(model, loss_fn, DATA, **SETTINGS, progress=False).save(tmp_path / "release")
    assert torch._dynamo.utils.counters["frames"]["total"] == frames

    stored = safetensors.torch.load_file(tmp_path / "release/model.safetensors")
    assert stored.keys() == build().state_dict().keys()
    for new in (build(), compiled(form, "eager")):
        loaded, _ = dplib.load(tmp_path / "release", new)
        assert_close([*loaded.parameters()], [*model.parameters()], rtol=0, atol=0)


def test_the_model_is_still_compiled_afterwards():
    torch.compiler.reset()
    graphs = []
    model = compiled("a function", lambda graph, _: graphs.append(graph) or graph)
    dplib.clipped_sum(model, loss_fn, DATA)
    assert not graphs
    model(DATA["x"])
    assert graphs


def test_weights_that_an_earlier_dplib_stored_under_compiled_names_open():
    trained = compiled("wrapped", "eager")
    nn.init.ones_(trained._orig_mod[1].weight)
    for new in (build(), compiled("wrapped", "eager"), compiled("a part", "eager")):
        load_weights(new, to_bytes(trained.state_dict()))
        assert_close([*new.parameters()], [*trained.parameters()], rtol=0, atol=0)
