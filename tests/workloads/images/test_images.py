import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dplib.errors import InputError
from dplib.registry import workload_from
from dplib.workloads.classification.images.networks import Backbone, Scattering, shifted
from dplib.workloads.common.head import CENTRE
from tests.support.arrays import all_rows, hits, settings_of, side, train, trainer_of

DIGITS = {"kind": "images", "path": "digits.npz", "shape": [8, 8], "classes": [*range(10)]}
MODELS = ["cnn", "two_layer", "scattering"]


@pytest.mark.parametrize("name", MODELS)
def test_each_model_learns_digits_on_the_fast_path(name, digits):
    training = {"steps": 40, "batch_size": 96}
    workload, experiment = settings_of(DIGITS, model={"name": name}, training=training)
    model = train(workload, experiment, digits[0])
    again = workload_from(workload.config()).from_weights(workload.weights(model))
    assert hits(workload, again, digits[1]).mean() > 0.6


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [[1, 1], [5, 70], [45, 28, 3], [2, 2, 3]])
def test_any_shape_is_differentiable_from_its_pixels(name, shape):
    workload, _ = settings_of(DIGITS | {"shape": shape}, model={"name": name})
    images = torch.rand(2, *workload.data.chw, requires_grad=True)
    logits = workload.build()(images)
    logits.sum().backward()
    assert logits.shape == (2, 10)
    assert images.grad.isfinite().all()


@pytest.mark.parametrize(("shape", "weights"), [([28, 28], 26_010), ([32, 32, 3], 550_570)])
def test_the_cnns_are_of_the_published_sizes(shape, weights):
    model = settings_of(DIGITS | {"shape": shape})[0].build()
    assert sum(each.numel() for each in model.parameters()) == weights


def test_features_are_computed_once_for_all_repeats(digits, monkeypatch):
    seen, forward = [], Scattering.forward
    monkeypatch.setattr(Scattering, "forward", lambda m, x: seen.append(len(x)) or forward(m, x))
    workload, _ = settings_of(DIGITS, model={"name": "scattering"})
    table, models = digits[0][:40], [workload.build(), workload.build()]
    first = all_rows(workload.objective(models[0], table).records)[0]["features"]
    seen.clear()
    assert torch.equal(all_rows(workload.objective(models[1], table).records)[0]["features"], first)
    assert not seen
    direct = models[0].encoder(workload.inputs(table))
    assert torch.cdist(first.double(), direct.double()).amin(1).max() < 1e-5


def test_a_view_is_a_crop_of_the_padded_image():
    images = torch.rand(25, 3, 28, 30)
    places = torch.cartesian_prod(torch.arange(5), torch.arange(5))
    padded = F.pad(images, [2] * 4, "replicate")
    crops = [x[:, y : y + 28, z : z + 30] for x, (y, z) in zip(padded, places, strict=True)]
    assert torch.equal(shifted(images, (places + 0.5) / 5), torch.stack(crops))


def test_sixteen_views_leave_the_sensitivity_and_epsilon_unchanged(digits):
    units = [0] * 11 + [1, 1, 2, 3, 4]  # the first has more records than a step takes
    table = side(digits[0]["label"][:16], units, pixels=digits[0]["pixels"][:16])
    dataset = DIGITS | {"unit": "owner", "labels": "labels.csv"}
    keys = {"model": {"name": "two_layer"}, "training": {"clip_norm": 1e-3, "batch_size": 2}}

    def clipped(table, **more):
        workload, experiment = settings_of(dataset, **keys, **more)
        trainer = trainer_of(workload, experiment, workload.build(), table)
        batch, owners = all_rows(trainer.records)
        [total] = trainer.clipper.bounded_by(1e-3)(batch, owners).gradients.values()
        return total, len(owners), trainer.mechanism.entries

    plain, records, mechanism = clipped(table)
    viewed, rows, same = clipped(table, augmentation=16)
    assert (records, rows, same) == (13, 16 * 13, mechanism)
    assert not torch.allclose(viewed, plain, atol=1e-5)
    for without in (table[11:], table[:-1]):
        moved = (viewed - clipped(without, augmentation=16)[0]).norm()
        assert moved == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("augmentation", [None, 2])
def test_an_empty_batch_is_a_step_too(digits, augmentation):
    keys = {"model": {"name": "scattering"}, "training": {"steps": 8, "batch_size": 1}}
    train(*settings_of(DIGITS, augmentation=augmentation, **keys), digits[0][:30])


def test_a_release_needs_no_backbone_and_a_second_training_never_runs_it(
    backbone, digits, tmp_path, monkeypatch
):
    model = {"name": "pretrained", "backbone": str(backbone)}
    workload, experiment = settings_of(DIGITS, model=model, training={"steps": 2})
    table = digits[0][:20]
    trained = train(workload.with_cache(tmp_path), experiment, table)
    images = workload.inputs(table).requires_grad_()
    logits = trained(images)
    assert torch.autograd.grad(logits[0, 0], images)[0][0].any()
    assert "pretrained model" in workload.caveats()[-1]

    second = workload_from(workload.config()).with_cache(tmp_path)
    fresh = second.build()
    with monkeypatch.context() as patch:
        patch.delattr(Backbone, "_pooled")
        trainer_of(second, experiment, fresh, table).run()
    torch.testing.assert_close(fresh(images), logits)

    files, config = workload.export(workload.weights(trained))
    shutil.rmtree(backbone)
    torch.testing.assert_close(workload_from(config).from_weights(*files.values())(images), logits)


def test_a_paid_centre_reaches_the_release_and_an_experiment_that_starts_from_it(
    backbone, digits, tmp_path, monkeypatch
):
    keys = {"model": {"name": "pretrained", "backbone": str(backbone)}}
    workload, _ = settings_of(DIGITS, privacy="none", **keys)
    workload, table = workload.with_cache(tmp_path), digits[0][:20]
    model, images = workload.build(), workload.inputs(table)
    statistic = workload.objective(model, table).statistics[CENTRE]
    statistic.take(statistic.by_unit().sum(0))
    torch.testing.assert_close(model.head.centre, model.encoder(images).mean(0))

    torch.nn.init.normal_(model.head.weight)
    logits, (files, config) = model(images), workload.export(workload.weights(model))
    for other in (workload_from(config), settings_of(DIGITS, paid_centring=False, **keys)[0]):
        torch.testing.assert_close(other.from_weights(*files.values())(images), logits)
    monkeypatch.delattr(Backbone, "_pooled")
    scored = workload.outputs_unit_by_unit(model, table)
    torch.testing.assert_close(scored, logits, atol=1e-4, rtol=0)


def test_a_backbone_sees_what_its_preprocessor_would_give(backbone):
    from transformers import AutoModel

    workload, _ = settings_of(
        DIGITS | {"shape": [48, 48, 3]},
        model={"name": "pretrained", "backbone": str(backbone), "resolution": 48},
    )
    images = torch.rand(2, 3, 48, 48)
    scaled = (images - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.2
    output = AutoModel.from_pretrained(backbone)(scaled)
    is_vit = output.last_hidden_state.ndim == 3
    pooled = output.last_hidden_state[:, 0] if is_vit else output.pooler_output.flatten(1)
    expected = F.layer_norm(pooled, [8], eps=0) / np.sqrt(8)
    torch.testing.assert_close(workload.build().encoder(images), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": {"name": "scattering", "width": 8}}, "only a linear layer"),
        ({"model": {"backbone": "a/b"}}, "go with `name: pretrained`"),
        ({"model": {"lora": {}}}, "unknown key 'lora'"),
        ({"pretraining": {"steps": 3}}, "`public_path` or `public_records`"),
        ({"dataset": "record"}, "did you mean 'records'"),
    ],
)
def test_mistakes_name_their_remedy(keys, message):
    with pytest.raises(InputError, match=message):
        settings_of(DIGITS, **keys)


def test_a_folder_without_a_model_is_refused(tmp_path):
    pytest.importorskip("transformers")
    workload, _ = settings_of(DIGITS, model={"name": "pretrained", "backbone": str(tmp_path)})
    with pytest.raises(InputError, match="cannot be loaded"):
        workload.build()
