"""Generators from before the towns and the paid texture keep their start and their households."""

import pytest
import torch

from dplib.params.loading import Params
from dplib.registry import workload_from, workload_of
from dplib.workloads.synthesis.network import crowd
from dplib.workloads.synthesis.population import SHARES, TEXTURED_SHARES
from tests.support.workloads import METERS

MAIN = {
    "dataset": "records",
    "workload": "synthesis",
    "privacy": {"epsilon": 3, "delta": 1e-6},
    "model": {"width": 4, "condition_width": 4},
    "pretraining": {"steps": 3, "batch_size": 4},
}


def workloads(**keys):
    """The earlier one, from the config that it stored, and the present one."""
    params = {"datasets": {"records": METERS}, "experiments": {"main": MAIN | keys}}
    params = Params.model_validate(params)
    dataset, experiment = params.datasets["records"], params.experiments["main"]
    earlier = workload_of(dataset, experiment.with_earlier_defaults())
    return workload_from(earlier.config()), workload_of(dataset, experiment)


def first_readings(workload):
    return crowd(workload.initial_model(None), 3, 1, seed=0)[:, 0, 0, 0].tolist()


def test_an_earlier_training_has_the_config_statistics_and_households_that_it_had():
    earlier, present = workloads()
    assert present.config().keys() - earlier.config().keys() == {"simulator", "paid_texture"}
    assert (earlier.statistics(), present.statistics()) == (SHARES, TEXTURED_SHARES)
    assert first_readings(earlier) == pytest.approx([0.53356, 0.12644, 0.089142], rel=1e-3)


def test_the_start_of_a_present_training_does_not_change():
    """If the towns have to change, the earlier ones stay as another value of `simulator`."""
    assert first_readings(workloads()[1]) == pytest.approx([0.4955, 0.10627, 0.078893], rel=1e-3)


def test_a_given_noise_multiplier_pays_for_no_more_statistics_than_it_did():
    _, present = workloads(privacy={"noise_multiplier": 5, "delta": 1e-6})
    assert (present.simulator, present.statistics()) == ("towns", SHARES)


@pytest.mark.parametrize("order", [1, -1])
def test_either_can_start_from_the_others_weights(order):
    source, target = workloads(pretraining="none")[::order]
    model = source.build()
    torch.nn.init.ones_(model.denoiser.from_steps.weight)
    started = target.with_initial_weights(source.weights(model)).initial_model(None)
    assert started.denoiser.from_steps.weight.eq(1).all()
    assert started.state_dict().keys() == target.build().state_dict().keys()
