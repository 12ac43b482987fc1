import numpy as np
import pytest
from pydantic import ValidationError

from dplib.data.records import digest_records
from dplib.data.two_patch.config import TwoPatchDataset
from dplib.stages.plan import planned
from dplib.workspace.accounts import account_of
from tests.support import stages
from tests.support.readers import splits_of


def simulate(**keys):
    dataset = TwoPatchDataset(kind="two_patch", **keys)
    return dataset, splits_of(dataset)


def patches(side):
    return side["pixels"].to_numpy().reshape(side.height, 2, -1)


def test_one_patch_is_the_feature_and_the_other_noise_that_is_orthogonal_to_it():
    dataset, splits = simulate(records=9000)
    assert [*dataset.feature_norms.values()] == [4, 2, 1.5, 0.5]
    for axis, (name, norm) in enumerate(dataset.feature_norms.items()):
        group, tested = (splits[side].filter(**{"group:feature": name}) for side in splits)
        assert group.height / 9000 == pytest.approx([4 / 9, 2 / 9, 2 / 9, 1 / 9][axis], abs=0.015)
        assert (tested.height, set(group["label"])) == (250, {axis // 2})
        is_feature = (patches(group) == norm * np.eye(100)[axis]).all(-1)
        assert (is_feature.sum(1) == 1).all()
        assert is_feature[:, 0].mean() == pytest.approx(0.5, abs=0.05)
        noise = patches(group)[~is_feature]
        assert not noise[:, :4].any()
        assert noise[:, 4:].std() == pytest.approx(0.2, rel=0.01)


def test_rotation_follows_its_formula_and_spares_the_public_side():
    dataset, splits = simulate(norms=[2, 0, 2, 0], majority_share=1, rotation=30, public_records=50)
    assert [*dataset.feature_norms] == ["class 1 majority", "class 2 majority"]
    first, second = 2 * np.eye(4)[[0, 2]]
    turned = np.array([0.75**0.5 * first + 0.5 * second, 0.75**0.5 * second - 0.5 * first])
    for name, features in {"train": turned, "test": turned, "public": [first, second]}.items():
        found = patches(splits[name]).sum(1)[:, :4]
        np.testing.assert_allclose(found, np.array(features)[splits[name]["label"]], atol=1e-6)


def test_the_seed_decides_and_the_sides_are_drawn_apart():
    def digests(**keys):
        return [
            digest_records(side, "two_patch")
            for side in simulate(public_records=450, **keys)[1].values()
        ]

    assert digests() == digests()
    assert len({*digests(), *digests(seed=1)}) == 6
    assert digests(test_records=9)[0] == digests()[0]


@pytest.mark.parametrize("keys", [{"path": "data"}, {"budget": {"epsilon": 1, "delta": 1e-5}}])
def test_it_has_no_files_and_no_budget(keys):
    with pytest.raises(ValidationError, match="simulated and public"):
        simulate(**keys)


def test_arms_have_their_own_accounts_and_rotation_is_no_new_ingest(tmp_path, monkeypatch):
    datasets = {"a": {"kind": "two_patch"}, "b": {"extends": "a", "rotation": 45}}
    main = {"dataset": "b", "workload": "classification", "privacy": "none"}
    stages.prepare(tmp_path, {"datasets": datasets, "experiments": {"main": main}})
    monkeypatch.chdir(tmp_path)
    assert not account_of(planned(), "a").identifiers & account_of(planned(), "b").identifiers
    for file, differs in (("plan/ingest/{}.json", False), ("validate/{}/digests.json", True)):
        a, b = (stages.read(tmp_path / "out", file.format(name)) for name in "ab")
        assert (a != b) == differs
