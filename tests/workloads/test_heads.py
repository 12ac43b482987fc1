"""The head on a frozen encoder: its paid centre, its start from class names, and its defaults."""

from contextlib import chdir

import polars as pl
import pytest
import torch
import torch.nn.functional as F

import dplib
from dplib.errors import InputError
from dplib.params.fields import parse
from dplib.params.loading import Params
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.stream import SecretStream
from dplib.release.folder import verify
from dplib.stages.plan import planned
from dplib.stages.planning import Training
from dplib.stages.trained import ExperimentContext
from dplib.workloads.classification.text.class_names import NamedHead
from dplib.workloads.classification.text.config import have_meaning, in_words
from dplib.workloads.common.head import CENTRE, Centring, StandardizedHead
from dplib.workloads.common.text.states import FrozenStates
from dplib.workloads.common.text.template import texts_of
from tests.support import stages
from tests.support.workloads import LABELLED_NOTES, PICTURES, Case, write_notes
from tests.workloads.text.models import save_encoder

PRIVATE = {"epsilon": 3, "delta": 1e-6}
FROZEN = {"name": "pretrained"}


def centring(states, units):
    head = StandardizedHead(states.shape[1], 2)
    return head, Centring(head, pl.DataFrame({"unit": units}), states.__getitem__).statistics[
        CENTRE
    ]


def centred(states, noise):
    head, statistic = centring(states, range(len(states)))
    statistic.take_noise(noise)
    total = GaussianSum(1, noise).privatize_vectors("sum", statistic.by_unit(), SecretStream(b"k"))
    statistic.take(total)
    statistic.take(total)  # as a training that is continued does
    return head


def narrow_states(records):
    """States of norm 1 that have much in common."""
    return F.normalize(1 + 0.5 * torch.randn(records, 64, generator=torch.manual_seed(0)))


def test_a_unit_gives_one_bounded_row_that_no_other_unit_changes():
    states, units = narrow_states(8), [*"aabccccd"]
    states[3:7] *= 1e9
    rows = centring(states, units)[1].by_unit()
    assert len(rows) == 4
    assert rows.norm(dim=1).max() <= 1 + 1e-12
    states[3] = torch.nan
    assert torch.equal(centring(states, units)[1].by_unit()[[0, 1, 3]], rows[[0, 1, 3]])
    assert torch.equal(centring(states[:3], units[:3])[1].by_unit(), rows[:2])


def test_many_units_give_features_a_mean_of_0_and_a_norm_of_1():
    states = narrow_states(5000)
    features = centred(states, noise=11).standardized(states)
    assert features.mean(0).norm() < 0.1
    assert features.norm(dim=1).mean() == pytest.approx(1, abs=0.1)


def test_a_sum_that_is_mostly_noise_leaves_the_head_as_it_was():
    head = centred(narrow_states(20), noise=11)
    assert head.centre.norm() < 0.1
    assert head.scale == pytest.approx(1)


@pytest.mark.parametrize(("shift", "sign"), [(0, 1), (1, -1)], ids=["true", "misleading"])
def test_training_trusts_true_names_and_not_misleading_ones(shift, sign):
    torch.manual_seed(0)
    names, labels = F.normalize(torch.randn(8, 64)), torch.arange(400) % 8
    states = F.normalize(names[labels] + 0.4 * torch.randn(400, 64))
    head = NamedHead(64, 8)
    head.start_from(names.roll(shift, 0))
    F.cross_entropy(head(states), labels).backward()
    assert sign * head.trust.weight.grad < 0
    torch.testing.assert_close(head.merged()(states), head(states))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["negative", "positive"], True),
        (["runway_length", "priceRange", "7"], True),
        (["天气", "体育"], True),
        (["0", "1"], False),
        (["yes", "no"], False),
        (["LABEL_0", "LABEL_1"], False),
        (["A12", "B7", "other"], False),
    ],
    ids=str,
)
def test_codes_are_not_taken_for_names(names, expected):
    assert have_meaning(names) is expected
    assert in_words("priceRange_max") == "price Range max"


def training_of(dataset, **keys):
    main = {"dataset": "records", "workload": "classification", "privacy": PRIVATE} | keys
    given = {"datasets": {"records": dataset | {"population": 5000}}, "experiments": {"main": main}}
    return Training(parse(Params, given, "params.yaml"), "main", lambda: None)


@pytest.mark.parametrize(("dataset", "keys"), [(LABELLED_NOTES, {}), (PICTURES, {"model": FROZEN})])
def test_with_nothing_set_every_unit_is_in_each_step_and_the_centre_is_paid_for(dataset, keys):
    training = training_of(dataset, **keys)
    assert (training.plan.mechanism.sample_rate, training.settings.optimizer) == (1, "sgd")
    assert CENTRE in training.plan.statistics
    # Gaussians without sampling compose exactly, and mu is 0.6477 at this epsilon and delta.
    mu = sum(each.steps / each.noise_multiplier**2 for each in training.plan.entries) ** 0.5
    assert 0.645 < mu <= 0.6478


@pytest.mark.parametrize(
    ("dataset", "keys"),
    [
        (LABELLED_NOTES, {"model": {"pretrained": "maker/base"}}),
        (LABELLED_NOTES, {"federated": {}}),
        (LABELLED_NOTES, {"privacy": {"noise_multiplier": 1, "delta": 1e-6}}),
        (PICTURES, {}),
        (PICTURES, {"model": FROZEN, "augmentation": 2}),
    ],
)
def test_other_trainings_pay_for_no_centre_and_keep_their_small_batches(dataset, keys):
    training = training_of(dataset, **keys)
    assert CENTRE not in training.plan.statistics
    assert "paid_centring" not in training.unstarted.config()
    assert training.plan.mechanism.sample_rate < 0.3


@pytest.mark.parametrize(("classes", "expected"), [(2, 0.5), (33, 1.0)])
def test_the_default_rate_leaves_the_stated_noise_in_a_logit(classes, expected):
    training = training_of(PICTURES | {"classes": [*range(classes)]}, model=FROZEN)
    mechanism, settings = training.plan.mechanism, training.settings
    in_a_step = mechanism.noise_multiplier * settings.clip_norm / mechanism.expected_batch_size
    noise = settings.learning_rate / (1 - settings.momentum) * in_a_step * mechanism.steps**0.5
    assert noise == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("key", ["learning_rate", "clip_norm"])
def test_a_searched_value_gets_the_defaults_that_it_would_get_in_training(key):
    searched = training_of(LABELLED_NOTES, search={f"training.{key}": [0.1, 0.2]})
    written = training_of(LABELLED_NOTES, training={key: 0.2})
    assert searched.settings_of({f"training.{key}": 0.2}) == written.settings


def test_a_centre_that_cannot_be_paid_for_is_refused():
    with pytest.raises(InputError, match="`paid_centring` is for a new head"):
        training_of(PICTURES, paid_centring=True)


def test_a_text_head_is_released_as_it_was_trained_and_retrained_from_the_cache(
    tmp_path, monkeypatch
):
    case = Case({"workload": "classification", "evaluation": {}}, LABELLED_NOTES, write_notes)
    model = {"pretrained": save_encoder(tmp_path / "bert"), "lora": "none", "pooling": "mean"}
    keys = {"model": model | {"max_input_tokens": 32}, "privacy": PRIVATE, "training": {"steps": 3}}
    stages.run(stages.lay_out(tmp_path, case, case.params(**keys)), "train", "evaluate", "release")
    with chdir(tmp_path):
        context = ExperimentContext(planned(), "main")
        trained = context.workload().from_weights(context.weights()).module
        texts = [text for [text] in texts_of(context.splits()["test"])]
    assert trained.head.names.any()
    assert stages.read(tmp_path, "out/train/main/run.json")["clipping_path"] == "fast"
    torch.testing.assert_close(dplib.load(tmp_path / "release/main").model(texts), trained(texts))
    statement, _ = verify(tmp_path / "release/main")
    assert CENTRE in [each.statistic for each in statement.mechanisms]
    methods = stages.read(tmp_path, "out/evaluate/main/scores.json")["methods"]
    assert {"zero_shot", "logistic"} <= methods.keys()

    monkeypatch.delattr(FrozenStates, "_compute")
    stages.run(stages.prepare(tmp_path, case.params(**keys, seed=1)), "train")
    assert stages.count_charges(tmp_path) == 2
