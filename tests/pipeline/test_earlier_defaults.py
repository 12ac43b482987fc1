"""Trainings that a dplib with other defaults began keep the settings that they were paid for."""

import pytest

from dplib.params.loading import Params
from dplib.stages.planning import Training
from tests.support.workloads import LABELLED_NOTES, PICTURES

MAIN = {
    "dataset": "records",
    "workload": "classification",
    "privacy": {"noise_multiplier": 2.0, "delta": 1e-6},
}


def training_of(dataset, is_earlier, **keys):
    params = {"datasets": {"records": dataset}, "experiments": {"main": MAIN | keys}}
    return Training(Params.model_validate(params), "main", list, has_earlier_defaults=is_earlier)


def test_the_earlier_default_for_texts_is_adapters_on_distilbert():
    earlier = training_of(LABELLED_NOTES, True, model={"max_input_tokens": 64})
    model = earlier.experiment.model
    assert (model.pretrained, model.lora.rank) == ("distilbert/distilbert-base-uncased", 4)
    assert (model.pooling, model.max_input_tokens) == (None, 64)
    assert earlier.experiment.runtime.microbatch_size == 48


@pytest.mark.parametrize(
    ("dataset", "model"),
    [
        (LABELLED_NOTES, {"lora": "none", "pooling": "mean"}),
        (PICTURES, {"name": "pretrained"}),
    ],
    ids=["texts", "images"],
)
def test_an_earlier_head_pays_for_no_statistic_and_has_no_new_key(dataset, model):
    keys = {"model": model, "privacy": {"epsilon": 3, "delta": 1e-6}}
    earlier, present = (training_of(dataset, each, **keys).unstarted for each in (True, False))
    assert (earlier.statistics(), len(present.statistics())) == ({}, 2)
    assert not earlier.config().keys() & {"paid_centring", "class_names", "class_counts"}
