import gc
import subprocess
import sys
from copy import deepcopy
from functools import partial
from operator import attrgetter

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import dplib
from tests.fitting.ways import WAYS, WIDTH, network

DATA = {"x": torch.randn(40, WIDTH, generator=torch.Generator().manual_seed(0))}
PRIVATE = {"population": 40, "epsilon": 1, "delta": 1e-5, "batch_size": 16}


def squared(model, batch):
    return model(batch["x"]).square()


def new_loop(model=None, **options):
    return dplib.PrivateLoop(model or network(), squared, DATA, **PRIVATE | {"epochs": 2} | options)


def finish_epoch(loop):
    return [loop.backward(batch) for batch in loop]


def test_it_takes_the_same_steps_as_fit(fixed_key):
    first, second = (
        train(network(), squared, DATA, epochs=2, **PRIVATE) for train in WAYS.values()
    )
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    assert first.statement.mechanisms == second.statement.mechanisms


def test_the_gradient_and_the_loss_are_those_of_the_rows_that_the_batch_shows():
    model = network()
    plain, loop = deepcopy(model), new_loop(model, private=False, units=torch.arange(40) // 2)
    for _, batch in zip(range(2), loop, strict=False):  # gradients add up, as in PyTorch
        expected = squared(plain, batch.rows())
        (expected.sum() / 2 / 16).backward()
        assert loop.backward(batch) == pytest.approx(expected.mean().item())
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


def test_a_batch_of_another_source_or_one_that_was_used_is_refused():
    loop = new_loop()
    batch = next(iter(loop))
    for foreign in (DATA, batch.rows(), next(iter(new_loop()))):
        with pytest.raises(dplib.InputError, match="did not draw"):
            loop.backward(foreign)
    loop.backward(batch)
    with pytest.raises(dplib.InputError, match="has been used"):
        loop.backward(batch)


def test_an_epoch_comes_from_the_population_and_none_follows_the_plan():
    loop = new_loop(population=70)
    assert (len(loop), loop.steps, loop.statement.mechanisms[0].steps) == (5, 10, 10)
    assert [len(finish_epoch(loop)) for _ in range(2)] == [5, 5]
    with pytest.raises(dplib.InputError, match="all 10 steps"):
        finish_epoch(loop)


def test_a_batch_may_be_looked_at_but_not_skipped():
    loop = new_loop()
    assert next(iter(loop)) is next(iter(loop))
    with pytest.raises(dplib.InputError, match="was skipped"):
        list(loop)
    assert len(finish_epoch(loop)) == 3
    with pytest.raises(dplib.InputError, match="whole to the loop's `backward`"):
        _x, _y = next(iter(loop))


def test_no_gradient_without_noise_is_left_or_let_in_until_the_loop_ends():
    model = network()
    squared(model, DATA).mean().backward()
    loop = new_loop(model)
    assert model[0].weight.grad is None
    with pytest.raises(dplib.InputError, match="without noise"):
        squared(model, DATA).mean().backward()
    assert all(each.grad is None for each in model.parameters())
    del loop
    gc.collect()
    squared(model, DATA).mean().backward()
    assert model[0].weight.grad is not None


def test_nor_is_one_let_into_weights_that_were_frozen_at_the_start():
    model = network()
    model[0].requires_grad_(False)
    loop = new_loop(model)
    assert not model[0].weight.requires_grad
    model.requires_grad_(False)[0].requires_grad_(True)
    with pytest.raises(dplib.InputError, match="without noise"):
        squared(model, DATA).mean().backward()
    loop.release()
    squared(model, DATA).mean().backward()


def take_step(loop, optimizer, between=lambda: None):
    loop.backward(next(iter(loop)))
    between()
    optimizer.step()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_that_is_cleared_before_the_step_is_pointed_out(set_to_none):
    loop = new_loop(model := network())
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(dplib.InputError, match="was cleared"):
        take_step(loop, optimizer, partial(optimizer.zero_grad, set_to_none))
    take_step(loop, optimizer)


def test_a_closure_may_give_the_gradient():
    loop = new_loop(model := network())
    optimizer = torch.optim.Adam(model.parameters())
    for batch in loop:
        optimizer.zero_grad()
        optimizer.step(partial(loop.backward, batch))
    assert optimizer.state[model[0].weight]["step"] == 3


def test_weights_outside_the_model_are_not_left_untrained_in_silence():
    model, head = network(), nn.Linear(1, 1)
    loop = dplib.PrivateLoop(model, lambda m, b: head(m(b["x"])), DATA, steps=2, **PRIVATE)
    with pytest.raises(dplib.InputError, match="not the model's"):
        take_step(loop, torch.optim.SGD([*model.parameters(), *head.parameters()]))


@pytest.mark.filterwarnings("ignore:these weights were trained before")
def test_a_script_cannot_resume_its_own_checkpoint_under_a_statement_of_the_rest(monkeypatch):
    first = new_loop(model := network())
    take_step(first, optimizer := torch.optim.Adam(model.parameters()))
    first.release()
    take_step(second := new_loop(model), optimizer)  # whose statement has both
    second.release()

    monkeypatch.setattr("dplib.release.lineage._BY_VALUE", {})  # as in a new process
    (model_again := network()).load_state_dict(model.state_dict())
    (again := torch.optim.Adam(model_again.parameters())).load_state_dict(optimizer.state_dict())
    with pytest.raises(dplib.InputError, match="resumes from its own checkpoint"):
        take_step(new_loop(model_again), again)


def test_statistics_that_the_callers_own_pass_takes_in_are_never_released():
    model = nn.Sequential(nn.BatchNorm1d(WIDTH), network()).eval()
    loop = new_loop(model)
    finish_epoch(loop)
    model.train()(DATA["x"])
    with pytest.raises(dplib.InputError, match="running_mean"):
        loop.release()
    assert not loop.release().model[0].running_mean.any()


def with_buffer():
    model = network()
    model.register_buffer("table", torch.linspace(0.1, 0.9, 3))
    return model


def test_a_buffer_of_another_shape_is_put_back_too():
    loop = new_loop(model := with_buffer())
    model.table = DATA["x"][0].clone()
    with pytest.raises(dplib.InputError, match="was put back"):
        loop.release()
    assert torch.equal(loop.release().model.table, with_buffer().table)


def test_a_buffer_may_be_cast_or_renamed_but_not_added():
    loop = new_loop(model := with_buffer())
    model.half().register_buffer("mean", DATA["x"].mean(0))
    with pytest.raises(dplib.InputError, match="'mean' was added"):
        loop.release()
    model.mean = model.table
    del model.table
    assert loop.release().model.mean.dtype == torch.float16


def test_a_callback_may_watch_a_model_with_buffers_in_half_precision():
    steps, model = [], with_buffer().bfloat16()
    WAYS["fit"](model, squared, DATA, after_step=lambda: steps.append(1), steps=2, **PRIVATE)
    assert len(steps) == 2
    assert torch.equal(model.table, with_buffer().table.bfloat16())


@pytest.mark.parametrize("train", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("was_trained", [False, True])
def test_weights_are_neither_frozen_nor_unfrozen_before_the_last_step(train, was_trained):
    def trained(steps):
        model = network()
        layer = model[0].requires_grad_(was_trained)
        switch = partial(layer.requires_grad_, not was_trained)
        return train(model, squared, DATA, after_step=switch, steps=steps, **PRIVATE)

    with pytest.raises(dplib.InputError, match="frozen, unfrozen or replaced"):
        trained(steps=2)
    assert trained(steps=1).statement.epsilon <= 1


def test_stopping_early_states_the_whole_plan_and_ends_the_loop(tmp_path):
    loop = new_loop()
    batch = next(iter(loop))
    assert loop.release().statement.mechanisms[0].steps == 6
    with pytest.raises(dplib.InputError, match="has made its release"):
        loop.backward(batch)
    nn.init.ones_(loop.release().model[0].weight)
    with pytest.raises(dplib.InputError, match="weights have changed"):
        loop.release().save(tmp_path / "release")


@pytest.mark.filterwarnings("ignore:these weights were trained before")
def test_two_loops_on_one_model_each_state_both():
    model = network()
    loops = new_loop(model), new_loop(model)
    for loop in loops[::-1]:
        finish_epoch(loop)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert [round(loop.release().statement.epsilon) for loop in loops] == [2, 2]


class Distributed(nn.parallel.DistributedDataParallel):
    def __init__(self):
        nn.Module.__init__(self)  # without the processes that it would connect to


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": None}, "`epochs` or `steps`"),
        ({"steps": 4}, "not both"),
        ({"epochs": 0}, "positive"),
        ({"population": None}, "round, public figure"),
        ({"delta": None}, "delta"),
        ({"private": None}, "True, or False"),
        ({"model": Distributed()}, "the model that it wraps"),
        ({"processes": 2}, "trains in one process"),
        ({"clip_norm": "auto"}, "a number"),
        ({"model": network().bfloat16()}, r"model\.float"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, message):
    with pytest.raises(dplib.InputError, match=message):
        new_loop(**options)


@pytest.mark.parametrize("train", WAYS.values(), ids=WAYS)
def test_units_without_a_finite_loss_are_pointed_out_once(train, caplog):
    data = {"x": DATA["x"].where(torch.arange(40)[:, None] < 20, torch.nan)}
    train(network(), squared, data, steps=3, **PRIVATE | {"batch_size": 40})
    assert caplog.text.count("loss is not finite") == 1


class Peak(nn.Linear):
    def __init__(self, write):
        super().__init__(WIDTH, 1)
        self.peak, self.write = nn.Parameter(torch.tensor(50.0), requires_grad=False), write

    def forward(self, x):
        if x.max() > self.peak:
            self.write(self.peak).copy_(x.max())
        return super().forward(x)


@pytest.mark.parametrize("train", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("write", [torch.Tensor.detach, attrgetter("data")], ids=["seen", "unseen"])
def test_a_row_that_a_refused_step_stored_in_a_weight_is_not_released_on_a_second_try(train, write):
    model, data = Peak(write), {"x": 1000 * DATA["x"]}
    for message in ("changes parameter '?peak", "'peak' is not finite"):
        with pytest.raises(dplib.InputError, match=message):
            train(model, squared, data, steps=1, **PRIVATE | {"batch_size": 40})


UNFINISHED = """
import torch, dplib
model, data = torch.nn.Linear(4, 1), {"x": torch.ones(9, 4)}
loop = dplib.PrivateLoop(model, lambda m, b: m(b["x"]), data, private=False, steps=1)
"""


def test_a_script_that_makes_no_release_ends_without_an_error():
    ended = subprocess.run([sys.executable, "-c", UNFINISHED], capture_output=True, check=False)
    assert (ended.returncode, b"Traceback" in ended.stderr) == (0, False)


def test_a_buffer_is_guarded_where_a_wrapper_gives_it_another_name_in_the_release():
    model = nn.Sequential(checkpoint_wrapper(nn.BatchNorm1d(WIDTH)), network()).eval()
    loop = new_loop(model)
    model.train()(DATA["x"])
    with pytest.raises(dplib.InputError, match="running_mean"):
        loop.release()


def test_a_release_that_is_refused_can_be_made_of_earlier_weights(user_home):
    account = dplib.Account("patients", epsilon=2, delta=1e-4)
    loop = new_loop(model := network(), account=account)
    finite = deepcopy(model.state_dict())
    nn.init.constant_(model[0].bias, torch.inf)
    with pytest.raises(dplib.InputError, match="not finite"):
        loop.release()
    model.load_state_dict(finite)
    with pytest.raises(dplib.InputError, match="without noise"):
        squared(model, DATA).mean().backward()
    assert loop.release().statement.epsilon <= 1
    assert account.spent().runs == 1
