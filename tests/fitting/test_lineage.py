"""Weights remember what they cost, by whatever way they reach a second `fit`."""

import itertools
import json
import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn

import dplib
from dplib.privacy.statement import OTHER_PEOPLE, PUBLIC_START
from dplib.release import lineage
from dplib.release.folder import verify

pytestmark = pytest.mark.filterwarnings("ignore:these weights were trained before")

DATA = {"x": torch.randn(12, 4, generator=torch.Generator().manual_seed(0))}
# Without sampling, which is quick to account for.
SETTINGS = {"population": 12, "noise_multiplier": 2, "delta": 1e-5, "steps": 2, "progress": False}


def squared(model, batch):
    return model(batch["x"].to(next(model.parameters()).dtype)).square().sum(1)


def network():
    torch.manual_seed(0)  # so that a new model starts from the very weights that a trained one did
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))


def fit(model, loss=squared, data=DATA, **keys):
    return dplib.fit(model, loss, data, **SETTINGS | keys)


def ancestors(model, **keys):
    return [each.id for each in fit(model, **keys).statement.ancestors]


def saved(release, folder):
    """As another process would find it."""
    release.save(folder)
    lineage._BY_VALUE.clear()
    return folder


def test_a_chain_adds_up_and_covers_what_an_independent_accountant_finds(tmp_path):
    import dp_accounting

    model, first = fit(network(), epsilon=3, noise_multiplier=None)
    with pytest.warns(UserWarning, match="trained before"):
        second = fit(model, epsilon=1, noise_multiplier=None, delta=1e-6)
    model, _ = dplib.load(saved(second, tmp_path / "second"), network())
    statement, epsilon = verify(saved(fit(model, epsilon=2, noise_multiplier=None), tmp_path / "3"))
    assert (epsilon, statement.delta) == (pytest.approx(6, rel=2e-3), 2.1e-5)
    assert statement.epsilon == epsilon
    assert {each.id for each in statement.ancestors} == {first.id, second.statement.id}
    assert "2 earlier trainings" in (tmp_path / "3/README.md").read_text()

    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-2)
    for each in (*statement.ancestors, statement):
        [entry] = each.mechanisms
        accountant.compose(dp_accounting.GaussianDpEvent(entry.noise_multiplier), entry.steps)
    assert 3 < accountant.get_epsilon(statement.delta) < epsilon


def with_weights_of(model):
    other = network().to(model[0].weight.dtype)
    other.load_state_dict(model.state_dict())
    return other


def edited(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(0.9)
    return model


@pytest.mark.parametrize(
    "carry",
    [
        deepcopy,
        with_weights_of,
        lambda model: nn.Sequential(model[0].requires_grad_(False), nn.Linear(4, 2)),
        lambda model: with_weights_of(model.bfloat16()),
        lambda model: with_weights_of(model.double()),
        lambda model: edited(deepcopy(model)),
        lambda model: edited(pickle.loads(pickle.dumps(model))),
        lambda model: nn.utils.parametrizations.weight_norm(edited(model)[0]),
    ],
    ids=["copy", "state", "new head", "bfloat16", "float64", "edited", "pickled", "renamed"],
)
def test_the_cost_follows_the_weights(carry):
    model, first = fit(network())
    assert ancestors(carry(model)) == [first.id]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_new_model_or_one_put_back_to_its_start_has_cost_nothing(dtype):
    model, _ = fit(network(), learning_rate=1e-4)  # too little to show in bfloat16
    assert ancestors(network().to(dtype)) == []
    model.load_state_dict(network().state_dict())
    assert ancestors(model) == []


def test_a_frozen_backbone_is_not_charged_for_a_head_that_was_loaded(tmp_path):
    model = network()
    model[0].requires_grad_(False)
    loaded, first = dplib.load(saved(fit(model), tmp_path / "first"), network())
    assert ancestors(network()) == []
    assert ancestors(with_weights_of(loaded)) == [first.id]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_frozen_weight_takes_on_the_cost_of_an_adapter_that_is_merged_into_it(
    is_loaded, tmp_path
):
    def adapted():
        return nn.Sequential(network()[0].requires_grad_(False), nn.Linear(4, 4, bias=False))

    release = fit(adapted())
    if is_loaded:
        release = dplib.load(saved(release, tmp_path / "first"), adapted())
    base, adapter = release.model
    assert ancestors(nn.Sequential(deepcopy(base).half(), nn.Linear(4, 1))) == []
    base.weight.data = adapter.weight.data @ base.weight.data
    assert ancestors(base.requires_grad_()) == [release.statement.id]


def test_two_branches_count_their_common_ancestor_once():
    model, first = fit(nn.Linear(4, 4))
    left, right = fit(deepcopy(model)), fit(deepcopy(model))
    joined = ancestors(nn.Sequential(left.model, right.model))
    assert sorted(joined) == sorted([first.id, left.statement.id, right.statement.id])


def test_an_interrupted_fit_counts_in_full_and_a_refused_one_not_at_all():
    model, steps = network().bfloat16(), itertools.count()

    def interrupted(model, batch):
        if len(batch["x"]) == 12 and next(steps) == 2:  # the checks use fewer rows
            raise KeyboardInterrupt
        return squared(model, batch)

    with pytest.raises(dplib.InputError):
        fit(model, lambda model, batch: squared(model, batch).mean())
    with pytest.raises(KeyboardInterrupt):
        fit(model, interrupted, steps=5, learning_rate=0.1)
    assert model[0].weight.dtype == torch.bfloat16
    [earlier] = fit(with_weights_of(model)).statement.ancestors
    assert earlier.mechanisms[0].steps == 5


def test_a_release_of_public_data_costs_nothing_whatever_its_unit(tmp_path):
    model, statement = fit(network(), unit_name="window")
    public = dplib.Release(model, statement.model_copy(update={"public_data": True}))
    model, _ = dplib.load(saved(public, tmp_path / "public"), network())
    second, _ = verify(saved(fit(model), tmp_path / "second"))
    assert (second.epsilon, second.delta) == (statement.epsilon, 1e-5)
    assert PUBLIC_START in second.not_covered


def test_another_unit_is_refused_unless_its_people_are_declared_to_be_others():
    model, first = fit(network(), unit_name="patient")
    with pytest.raises(dplib.InputError, match=f"one 'patient'.*{first.id}"):
        fit(model)
    with pytest.raises(dplib.InputError, match="not the id"):
        fit(model, unrelated=["mistyped"])
    second = fit(model, unrelated=[first.id]).statement
    assert second.epsilon == first.epsilon
    assert OTHER_PEOPLE in second.not_covered
    assert ancestors(model, unrelated=[first.id]) == [second.id]


def test_the_same_rows_in_other_units_of_the_same_name_are_refused():
    model, first = fit(network(), units=torch.arange(12) // 2)
    with pytest.raises(dplib.InputError, match="other `units`"):
        fit(model, units=torch.arange(12) // 4)
    assert ancestors(model, units=100 - torch.arange(12) // 2) == [first.id]


@pytest.mark.parametrize("rows", [12, 600])
def test_units_are_compared_whatever_the_order_of_the_rows(rows):
    generator = torch.Generator().manual_seed(1)
    data = {"x": torch.randn(rows, 4, generator=generator), "y": torch.arange(rows) % 2}
    order, pairs = torch.randperm(rows, generator=generator), torch.arange(rows) // 2
    shuffled = {key: column[order] for key, column in data.items()}
    model, first = fit(network(), data=data, units=pairs)
    for others in (pairs[order] // 2, pairs):  # the second leaves the units behind, unshuffled
        with pytest.raises(dplib.InputError, match="other `units`"):
            fit(model, data=shuffled, units=others)
    assert ancestors(model, data=shuffled, units=pairs[order]) == [first.id]


def test_other_rows_may_have_other_units():
    model, first = fit(network(), units=torch.arange(12) // 2)
    assert ancestors(model, data={"x": DATA["x"] + 1}, units=torch.arange(12) // 4) == [first.id]


def test_deltas_that_add_up_to_too_much_are_refused():
    model, _ = fit(network(), delta=0.05)
    with pytest.raises(dplib.InputError, match=r"would come to 0\.1"):
        fit(model, delta=0.05)


def test_verify_recomputes_every_ancestor(tmp_path):
    folder = saved(fit(fit(network()).model), tmp_path / "release")
    written = (folder / "statement.json").read_text()
    for edit, message in [
        (lambda statement: statement["ancestors"].clear(), "delta is not the sum"),
        (lambda statement: statement["ancestors"][0]["mechanisms"][0].update(steps=3), "underst"),
        (lambda statement: statement["ancestors"][0].update(epsilon=1), "understated"),
        (lambda statement: statement["ancestors"][0].update(unit="meter"), "another unit"),
        (lambda statement: statement.update(own=None), "need `own`"),
    ]:
        edit(statement := json.loads(written))
        (folder / "statement.json").write_text(json.dumps(statement))
        with pytest.raises(dplib.InputError, match=message):
            verify(folder)
