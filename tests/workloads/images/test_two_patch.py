import numpy as np
import pandas as pd
import pytest
import torch

from dplib import InputError, load
from dplib.params.loading import load_params
from dplib.registry import workload_from
from dplib.workloads.classification.images.networks import with_new_noise
from tests.support.arrays import hits, released, settings_of, side, train

TWO_PATCH = {"kind": "two_patch"}


def two_patch(groups, norms=(4, 2, 1.5, 0.5), seed=0):
    random, rows = np.random.default_rng(seed), np.arange(len(groups))
    patches = np.zeros((len(groups), 2, 100), np.float32)
    place = random.integers(2, size=len(groups))
    patches[rows, place, groups] = np.array(norms)[groups]
    patches[rows, 1 - place, 4:] = random.normal(0, 0.2, (len(groups), 96))
    return side(groups // 2, pixels=patches.reshape(len(groups), -1))


def test_the_network_is_the_papers_equation():
    workload, _ = settings_of(TWO_PATCH)
    model, x = workload.build(), workload.inputs(two_patch(np.arange(4)))
    [weights] = model.parameters()
    w, patches = weights.view(2, 32, 100), x.view(4, 2, 100)
    expected = torch.einsum("krd,npd->nkrp", w, patches).relu().sum((2, 3)) / 32
    torch.testing.assert_close(model(x), expected)
    assert weights.std().item() == pytest.approx(0.1, rel=0.05)


def test_noise_costs_the_weakest_group_most():
    groups = np.repeat(np.arange(4), [200, 100, 100, 50])
    workload, experiment = settings_of(TWO_PATCH, privacy={"noise_multiplier": 3.84, "delta": 1e-5})
    model = train(workload, experiment, two_patch(groups))
    accuracy = hits(workload, model, two_patch(np.arange(800) % 4, seed=1)).reshape(-1, 4).mean(0)
    assert accuracy[:3].min() > 0.95 > 0.85 > accuracy[3]


def test_a_view_redraws_the_noise_patch_alone():
    x = torch.tensor(two_patch(np.arange(400) % 4)["pixels"].to_numpy())
    uniforms = torch.rand(400, 96, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    view = with_new_noise(x, uniforms, 0.2)
    changed = (view != x).view(400, 2, 100)
    assert not changed[:, :, :4].any()
    assert torch.equal(changed.any(2), ~x.view(400, 2, 100)[:, :, :4].any(2))
    assert view[view != x].std().item() == pytest.approx(0.2, rel=0.02)


def test_pretraining_learns_from_the_public_records_and_is_the_same_each_time():
    dataset, public = TWO_PATCH | {"public_records": 200}, two_patch(np.arange(200) % 2 * 2)
    workload, experiment = settings_of(
        dataset, training={"learning_rate": 1e-6}, pretraining={"steps": 20, "learning_rate": 10}
    )
    models = [workload.build(), workload.build()]
    workload.pretrain(models[0], public)
    workload_from(workload.config()).pretrain(models[1], public)
    assert workload.weights(models[0]) == workload.weights(models[1])
    assert hits(workload, models[0], two_patch(np.arange(100) % 2 * 2, seed=1)).all()
    assert experiment.reads_public(dataset)


def test_a_data_set_extends_another(tmp_path):
    (tmp_path / "params.yaml").write_text(
        "datasets: {plain: {kind: two_patch, noise: 0.3}, turned: {extends: plain, rotation: 9}}"
        "\nexperiments: {main: {dataset: turned, workload: classification, privacy: none}}"
    )
    turned = load_params(tmp_path / "params.yaml").datasets["turned"]
    assert (turned.noise, turned.rotation) == (0.3, 9)


def test_a_release_opens_in_python_and_has_no_files_to_label(tmp_path, dplib):
    dataset = TWO_PATCH | {"test_records": 20, "public_records": 40}
    release = released(tmp_path, dataset, augmentation=2, pretraining={"steps": 2})
    model, statement = load(release)
    assert model(torch.zeros(3, 200)).shape == (3, 2)
    assert "declared public" in statement.not_covered[-1]
    refusal = dplib("predict", release, "params.yaml", "-o", "o.csv", cwd=tmp_path, fails=True)
    assert "dplib.load" in refusal
    rows = two_patch(np.arange(4))["pixels"].to_numpy()
    answers = load(release).predict(pd.DataFrame({"patches": [*rows]}))
    chances = torch.tensor(answers.drop(columns="label").to_numpy())
    torch.testing.assert_close(chances, model(torch.tensor(rows)).softmax(1))
    with pytest.raises(InputError, match="200 numbers in each row"):
        load(release).predict(pd.DataFrame({"patches": [*rows[:, 1:]]}))
