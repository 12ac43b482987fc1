"""What `fit` does with a torch optimiser, a callback, a checkpoint folder and an account."""

import shutil
import tarfile
from contextlib import chdir
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

import dplib
from dplib.params.loading import load_params
from dplib.workspace.stamp import Stamp
from tests.fitting.ways import WAYS, WIDTH, network
from tests.support import stages
from tests.support.workloads import WORKLOADS

DATA = {"x": torch.randn(40, WIDTH, generator=torch.Generator().manual_seed(0))}
PRIVATE = {"population": 40, "epsilon": 1, "delta": 1e-6, "batch_size": 20}


def squared(model, batch):
    return (model(batch["x"]) - 1).square()


def fit(model=None, data=DATA, **options):
    length = {} if "epochs" in options else {"steps": 6}
    return dplib.fit(
        model or network(), squared, data, progress=False, **PRIVATE | length | options
    )


def with_adamw(model, lr=0.1):
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    return {"optimizer": optimizer, "scheduler": lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)}


def test_without_privacy_it_is_the_plain_loop_with_that_optimiser_and_scheduler():
    model, plain = network(), network()
    fit(model, private=False, batch_size=40, **with_adamw(model))
    optimizer, scheduler = with_adamw(plain).values()
    for _ in range(6):
        optimizer.zero_grad()
        squared(plain, DATA).mean().backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("train", WAYS.values(), ids=WAYS)
def test_a_training_without_privacy_gives_no_release_now_or_later(train, tmp_path):
    model = network()
    start = deepcopy(model.state_dict())
    release = train(model, squared, DATA, private=False, steps=2)
    assert release.statement is None
    with pytest.raises(dplib.InputError, match="private=False"):
        release.save(tmp_path / "release")
    (twin := network(1)).load_state_dict(model.state_dict())
    for each in (model, deepcopy(model), twin):
        with pytest.raises(dplib.InputError, match="private=False"):
            fit(each)
    model.load_state_dict(start)
    assert fit(model).statement.epsilon <= 1


def test_the_callback_follows_each_epoch_and_a_scheduler_may_too():
    model, seen = network(), []
    own = with_adamw(model)

    def callback(progress):
        seen.append((*progress[:3], own["scheduler"].get_last_lr()[0], model.training))
        assert progress.loss > 0
        model.eval()

    fit(model, epochs=2.5, callback=callback, scheduler_interval="epoch", **own)
    assert seen == [(2, 5, 1, 0.1, True), (4, 5, 2, 0.05, True), (5, 5, 2.5, 0.05, True)]


def test_weights_that_the_optimiser_leaves_alone_take_no_part_of_the_clip_norm(fixed_key):
    idle, frozen = network(), network()
    frozen[0].requires_grad_(False)
    for model in (idle, frozen):
        fit(model, clip_norm=0.01, optimizer=torch.optim.SGD(model[2].parameters(), lr=1))
    torch.testing.assert_close(idle.state_dict(), frozen.state_dict(), rtol=0, atol=0)
    assert idle[0].weight.requires_grad


def test_a_torch_optimiser_moves_half_precision_weights_through_float32():
    model = network().half()
    start = model[0].weight.clone()
    fit(model, **with_adamw(model, lr=1e-3))
    assert model[0].weight.dtype == torch.float16
    assert 1e-3 < (model[0].weight - start).abs().max() < 1e-2


def stepped(optimizer, model):
    squared(model, DATA).mean().backward()
    optimizer.step()
    return {}


class TwoPasses(torch.optim.SGD):
    def step(self, closure):
        return closure(), closure()


MISTAKES = {
    "TwoPasses cannot step": lambda _, model: {"optimizer": TwoPasses(model.parameters())},
    "learning_rate": lambda optimizer, _: {"learning_rate": 0.1},
    "a built one": lambda optimizer, _: {"optimizer": torch.optim.AdamW},
    "as AdamW does": lambda optimizer, _: {"optimizer": "adamw"},
    "not the model's": lambda *_: with_adamw(network()),
    "LBFGS": lambda _, model: {"optimizer": torch.optim.LBFGS(model.parameters())},
    "has taken steps": stepped,
    "on `optimizer`": lambda _, model: {"scheduler": with_adamw(model)["scheduler"]},
    "needs its": lambda _, model: with_adamw(model) | {"optimizer": "adam"},
    "exact loss": lambda optimizer, _: {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer)},
    "ends after 3": lambda optimizer, _: {"scheduler": lr_scheduler.OneCycleLR(optimizer, 1, 3)},
    "counts epochs": lambda own, _: {"scheduler": lr_scheduler.StepLR(own, 1), "steps": 20},
    "one function": lambda *_: {"callback": [print]},
    "give its budget": lambda *_: {"account": "patients"},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_before_the_charge(message, user_home):
    model, account = network(), dplib.Account("a", epsilon=5, delta=1e-4)
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(dplib.InputError, match=message):
        fit(
            model,
            **{"optimizer": optimizer, "account": account} | MISTAKES[message](optimizer, model),
        )
    assert not account.spent().runs


def stop_at(step):
    def callback(progress):
        if progress.step == step:
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize("options", [with_adamw, lambda _: {"optimizer": "adam_bc", "ema": 0.5}])
@pytest.mark.parametrize("is_same_model", [True, False])
def test_a_continued_training_ends_where_an_unbroken_one_does(
    options, is_same_model, tmp_path, fixed_key
):
    whole, model = network(), network()
    own = options(model)
    with pytest.raises(KeyboardInterrupt):
        fit(model, checkpoint=tmp_path, callback=stop_at(4), **own)
    if not is_same_model:
        model = network(1)
        own = options(model)
    statement = fit(model, checkpoint=tmp_path, **own).statement
    fit(whole, **options(whole))
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert statement.epsilon <= 1


def test_steps_that_will_be_taken_again_do_not_stay_in_the_model(tmp_path, monkeypatch):
    model, seen = network(), []

    def interrupted(watch):
        if watch._run.trainer.steps_taken == 3:
            raise KeyboardInterrupt
        after_step(watch)

    after_step = dplib.fitting.fit._Watch.after_step
    monkeypatch.setattr("dplib.fitting.fit._Watch.after_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(
            model, checkpoint=tmp_path, callback=lambda _: seen.append(deepcopy(model.state_dict()))
        )
    torch.testing.assert_close([model.state_dict()], seen, rtol=0, atol=0)


def test_a_finished_folder_gives_its_model_again_and_no_other(tmp_path, user_home):
    account = dplib.Account("a", epsilon=5, delta=1e-4)
    paid = {"checkpoint": tmp_path / "folder", "account": account}
    first = fit(**paid).statement
    with pytest.warns(UserWarning, match="finished training"):
        again = fit(network(1), **paid).statement
    assert (again.id, again.files) == (first.id, first.files)

    frozen = network()
    frozen[0].requires_grad_(False)
    changes = [{"steps": 7}, {"epsilon": 2}, {"learning_rate": 1}, {"model": frozen}]
    changes += [{"data": {"x": -DATA["x"]}}, {"units": torch.arange(40) // 2}]
    for change in changes:
        with pytest.raises(dplib.InputError, match="other settings"):
            fit(**paid | change)
    for other in (None, dplib.Account("b", epsilon=5, delta=1e-4)):
        with pytest.raises(dplib.InputError, match="another `account`"):
            fit(**paid | {"account": other})
    assert account.spent().runs == 1


def test_a_copy_of_the_folder_gives_no_second_model(tmp_path, user_home):
    account = dplib.Account("a", epsilon=5, delta=1e-4)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path / "one", account=account, callback=stop_at(2))
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    fit(checkpoint=tmp_path / "one", account=account)
    with pytest.raises(dplib.InputError, match="lacks the latest checkpoint"):
        fit(checkpoint=tmp_path / "two", account=account)


@pytest.mark.parametrize("train", WAYS.values(), ids=WAYS)
def test_an_account_refuses_what_would_overspend_until_it_is_raised(train, user_home):
    def spend(account, **options):
        model = network()
        settings = PRIVATE | {"steps": 2, "account": account} | options
        return train(model, squared, DATA, **settings).statement

    low, high = (dplib.Account("Patients", epsilon=each, delta=1e-4) for each in (1.1, 5))
    spend(low, private=False)
    assert spend(low).spent_before.non_private_runs == 1
    with pytest.raises(dplib.InputError, match=r"over the budget of epsilon 1.1 .* `Account`"):
        spend(low)
    with pytest.raises(dplib.InputError, match=r"binds until its `raise_budget\(\)`"):
        spend(high)
    high.raise_budget()
    assert spend(high).spent_before.epsilon == pytest.approx(1, abs=0.02)
    with pytest.raises(dplib.InputError, match="protecting each record"):
        spend(high, units=torch.arange(40) // 2)


def test_in_a_workspace_it_draws_on_the_budget_of_the_pipeline(tmp_path, user_home, dplib):
    from dplib import Account, InputError

    case = WORKLOADS["diffusion"]
    folder = stages.lay_out(tmp_path, case, case.params())
    stages.run(folder, "train")
    with chdir(folder):
        before = Account("records").spent()
        with pytest.raises(InputError, match="pass each row's in `units`"):
            fit(account="records")
        statement = fit(account="records", units=torch.arange(40), epsilon=0.1).statement
        assert statement.spent_before.runs == before.runs == 1
        assert Account("records").spent().runs == 2
        assert Account(" Records").spent().runs == 2
        budget = load_params().datasets["records"].budget
    same = Account("records", budget.epsilon, budget.delta)
    (folder / "notebooks").mkdir()
    with chdir(folder / "notebooks"), pytest.raises(InputError, match="run this from"):
        same.spent()
    with chdir(folder):
        fit(account=same, units=torch.arange(40), epsilon=0.1)
    assert same.spent().runs == 3  # the same call, from any other folder
    elsewhere = fit(account=same, units=torch.arange(40), unit_name="meter", epsilon=0.1)
    assert elsewhere.statement.spent_before.runs == 3


def test_an_account_of_another_ledger_is_refused_before_the_charge(
    tmp_path, user_home, monkeypatch
):
    case = WORKLOADS["diffusion"]
    folder = stages.lay_out(tmp_path, case, case.params())
    Stamp().write(folder)
    budget = load_params(folder / "params.yaml").datasets["records"].budget
    options = {"account": dplib.Account("records", budget.epsilon, budget.delta), "epsilon": 0.1}
    fit(units=torch.arange(40), **options)
    monkeypatch.setenv("DPLIB_LEDGER", str(tmp_path / "other.db"))
    with chdir(folder):
        with pytest.raises(dplib.InputError, match="ledger"):
            fit(units=torch.arange(40), **options)
        assert dplib.Account("records").spent().runs == 0


def test_a_workspace_of_an_earlier_format_gets_no_second_budget(tmp_path, user_home):
    with tarfile.open(Path(__file__).parents[1] / "workspace/stored/format-1.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    name, dataset = next(iter(load_params(tmp_path / "params.yaml").datasets.items()))
    account = dplib.Account(name, dataset.budget.epsilon, dataset.budget.delta)
    with chdir(tmp_path), pytest.raises(dplib.InputError, match="dplib upgrade"):
        fit(account=account, units=torch.arange(40), epsilon=0.1)


@pytest.mark.parametrize("has_params", [False, True], ids=["alone", "beside another tool's file"])
def test_a_users_ledger_in_a_folder_named_dplib_makes_no_workspace(
    has_params, tmp_path, user_home, monkeypatch
):
    monkeypatch.setenv("DPLIB_HOME", str(tmp_path / ".dplib"))
    if has_params:
        (tmp_path / "params.yaml").write_text("train: {depth: 3}")
    (tmp_path / "project").mkdir()
    account = dplib.Account("patients", epsilon=2, delta=1e-4)
    with chdir(tmp_path / "project"):
        fit(account=account, epsilon=0.1)
        assert account.spent().runs == 1
