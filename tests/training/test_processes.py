"""Two processes train as one does, and share no more than they must."""

import math
import os
import shutil
from contextlib import chdir, contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dplib
from dplib.errors import InputError
from dplib.privacy.stream import SecretStream
from dplib.stages.plan import planned
from dplib.training import checkpoints
from dplib.training.distributed import process_group
from dplib.training.distributed.executor import owners_of
from dplib.training.distributed.process_group import ProcessGroup, Stopped, as_bytes
from dplib.training.trainer import Trainer
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import open_ledger
from tasks import train
from tests.support import stages
from tests.support.workloads import PAPER, WORKLOADS, Case
from tests.training.clients import RULES, WIDTH, rows_of, squared_error, weights_of
from tests.training.pair import pair_of_processes

KEY = b"fixed"
# Adam would make a rounding error as large as any other gradient.
SGD = {"steps": 4, "batch_size": 24, "optimizer": "sgd", "learning_rate": 0.5}
MODELS = WORKLOADS | {"paper": Case(PAPER)}


@pytest.fixture(scope="module")
def both():
    with pair_of_processes() as both:
        yield both


def rank():
    return int(os.environ.get("RANK", 0))


def succeeded(results):
    for each in results:
        if isinstance(each, Exception):
            raise each
    return results


@contextmanager
def fixed_key(key=KEY):
    """On process 0 alone, since no other's key may matter."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process_group, "_LAST_WORDS", 0)
        if key and not rank():
            patch.setattr("dplib.training.trainer.SecretStream", lambda: SecretStream(key))
        yield patch


def train_stage(*folders, stop_at=None):
    with fixed_key() as patch, chdir(folders[rank() % len(folders)]):
        patch.setattr(checkpoints, "_LEAST_INTERVAL", 0)
        patch.setattr(checkpoints, "_MOST_OVERHEAD", 1e9)
        step = Trainer.step
        patch.setattr(Trainer, "step", lambda x: 1 / (x.steps_taken != stop_at) and step(x))
        train.main("main")


def charges(folder):
    with chdir(folder):
        return open_ledger(planned()).balance(account_of(planned(), "records")).charges


def copies(folder, *names):
    return [shutil.copytree(folder, folder.with_name(name)) for name in names]


def assert_trained_alike(one, two):
    files = sorted((one / "out/train/main").rglob("*.safetensors"))
    assert files
    for file in files:
        expected, actual = load_file(file), load_file(two / file.relative_to(one))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("case", MODELS.values(), ids=MODELS)
def test_two_processes_give_the_model_of_one_under_a_fixed_key(case, both, tmp_path):
    one = stages.lay_out(tmp_path / "one", case, case.params(training=SGD))
    first, second = copies(one, "first", "second")
    untouched = stages.contents(second)
    train_stage(one)
    succeeded(both(partial(train_stage, first, second)))

    assert_trained_alike(one, first)
    assert len(charges(first)) == 1
    written = stages.contents(second).items() - untouched.items()
    assert not [name for name, _ in written if "cache" not in name]


def test_repeats_and_a_checkpoint_survive_a_failure(both, tmp_path):
    case = WORKLOADS["synthesis"]  # whose statistics must reach the others from the checkpoint
    params = case.params(training=SGD | {"freeze": "smallest"}, repeats=2)
    one = stages.lay_out(tmp_path / "one", case, params)
    [two] = copies(one, "two")
    train_stage(one)
    with pytest.raises(ZeroDivisionError):  # one process begins what two continue
        train_stage(two, stop_at=1)
    failed, stopped = both(partial(train_stage, two, stop_at=3))
    assert (type(failed), type(stopped)) == (ZeroDivisionError, Stopped)
    succeeded(both(partial(train_stage, two)))
    assert_trained_alike(one, two)
    assert len(charges(two)) == 2


def test_workspaces_with_other_data_are_refused_before_any_charge(both, tmp_path):
    case = WORKLOADS["table"]
    folders = [stages.lay_out(tmp_path / str(n), case, extreme=bool(n)) for n in (0, 1)]
    for error in both(partial(train_stage, *folders)):
        assert isinstance(error, InputError)
        assert "differ in their data" in str(error)
    assert not charges(folders[0])


def network(seed=0):
    torch.manual_seed(seed)
    layers = (nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))
    return nn.Sequential(*layers).double()


def fit(model, loss=squared_error, clients=60, seed=0, **keys):
    data, units = rows_of(clients, seed)
    settings = {"noise_multiplier": 1.0, "delta": 1e-5, "population": 60, "batch_size": 30}
    settings |= {"steps": 5, "optimizer": "sgd", "progress": False, "device": "cpu"}
    return dplib.fit(model, loss, data, units=units, **settings | keys)


def fitted_weights(**keys):
    with fixed_key():  # the other process starts from other weights, and must not keep them
        return weights_of(fit(network(seed=rank()), **keys).model).numpy()


FEDERATED = {"federated": {"local_steps": 2, "local_batch_size": 2}}
METHODS = {
    rule: FEDERATED | {"threshold": rule, "public_data": rows_of(9, seed=9)[0]}
    for rule in RULES
    if rule != "dynamic"  # which asks nothing new of the units, and is slow to account
} | {
    "central histogram": {"clip_norm": "auto"},
    "one gradient": {"federated": {}, "clip_norm": 0.1},
    "muon probes": {"optimizer": "muon_bc", "ema": 0.9},
    "freezing": {"freeze": "largest", "steps": 8},
    "empty shards": {"batch_size": 1, "steps": 20},
    "empty cohorts": FEDERATED | {"batch_size": 1, "steps": 10},
    "one unit": {"clients": 1, "population": 1},
}


def fitted_by(method):
    return fitted_weights(**METHODS[method])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", METHODS)
def test_fit_gives_every_process_the_model_of_one(method, both):
    expected = fitted_by(method)
    first, second = succeeded(both(partial(fitted_by, method)))
    assert np.abs(expected - weights_of(network()).numpy()).max() > 1e-3
    np.testing.assert_allclose(first, expected, rtol=0, atol=1e-10)
    assert (first == second).all()


def noise_of_a_step():
    model = nn.ParameterList([torch.zeros(100_000, dtype=torch.float64)])
    keys = {"learning_rate": 1, "schedule": "constant", "momentum": 0, "clip_norm": 2, "steps": 1}
    fit(model, lambda model, batch: batch["y"] + 0 * model[0][0], noise_multiplier=3, **keys)
    return weights_of(model).numpy()


def test_the_noise_is_added_once_and_is_new_each_time(both):
    noises = [noise_of_a_step(), *(succeeded(both(noise_of_a_step))[0] for _ in range(2))]
    for noise in noises:
        assert noise.std() == pytest.approx(3 * 2 / 30, rel=4.5 / math.sqrt(2 * len(noise)))
    assert abs(np.corrcoef(noises[1:])[0, 1]) < 4.5 / math.sqrt(len(noise))


def overheard():
    """All the messages that this process sends, and the loss's own draws during the steps."""
    messages, draws, send = [], [], ProcessGroup._send

    def loss(model, batch):
        if any("chosen" in each for each in messages) or (rank() and len(messages) > 3):
            draws.append(torch.rand(()).item())
        return squared_error(model, batch)

    with fixed_key() as patch:
        patch.setattr(
            ProcessGroup, "_send", lambda *given: messages.append(given[2]) or send(*given)
        )
        fit(network(), loss)
    return b"".join(as_bytes(x) for each in messages for x in each.values()), draws


def test_the_keys_of_noise_and_sampling_stay_on_process_0_and_no_dropout_is_shared(both):
    (sent, draws), (_, other_draws) = succeeded(both(overheard))
    root = SecretStream(KEY)
    assert root.export_key() not in sent
    for step in map(root.child, range(5)):
        assert step.child("loss").export_key() in sent  # so a key that is sent would be found
        secret = [step, *map(step.child, ("noise", "sampling", "poll", "census", "probes"))]
        assert not any(each.export_key() in sent for each in secret)
    assert min(len({*draws}), len({*other_draws})) >= 5
    assert not {*draws} & {*other_draws}


def test_a_unit_stays_with_its_process_whoever_else_is_there():
    ids = np.arange(9000) * 3
    owners = owners_of(ids, 3)
    assert (owners_of(ids[1::2], 3) == owners[1::2]).all()
    assert np.bincount(owners) == pytest.approx([3000] * 3, rel=0.06)


def fit_unlike(what):
    model, keys = network(), {}
    if rank() and what == "frozen weights":
        nn.init.zeros_(model[0].weight)
    model[0].requires_grad_(False)
    if rank():
        keys = {"data": {"seed": 1}, "settings": {"noise_multiplier": 2}}.get(what, {})
    fit(model, **keys)


@pytest.mark.parametrize("what", ["data", "settings", "frozen weights"])
def test_processes_that_differ_are_all_refused(what, both):
    for error in both(partial(fit_unlike, what)):
        assert isinstance(error, InputError)
        assert f"{what}; start every process with" in str(error)


def fit_failing_on(failing):
    def loss(model, batch):
        if rank() == failing and model[0].weight[0, 0] != first:
            raise KeyError("zebra")
        return squared_error(model, batch)

    first = network()[0].weight[0, 0].item()
    fit(network(), loss)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_stops_the_other_process_and_tells_it_no_private_text(failing, both):
    errors = both(partial(fit_failing_on, failing))
    assert isinstance(errors.pop(failing), KeyError)
    assert str(*errors) == f"process {failing} of 2 stopped the training: KeyError"


def fit_alone():

    return rank() or fitted_weights(processes=1)


def test_one_process_of_torchrun_may_fit_alone(both):
    assert (both(fit_alone)[0] == fitted_weights()).all()
    with pytest.raises(InputError, match="torchrun --standalone --nproc-per-node 2"):
        fit(network(), processes=2)


def loop_of(**keys):
    data, units = rows_of(60, 0)
    settings = {"noise_multiplier": 1.0, "delta": 1e-5, "population": 60, "steps": 2}
    return dplib.PrivateLoop(network(), squared_error, data, units=units, **settings | keys).steps


def test_a_loop_in_each_process_would_be_several_trainings(both):
    for error in both(loop_of):
        assert isinstance(error, InputError)
        assert "`processes=1`" in str(error)
    assert both(partial(loop_of, processes=1)) == [2, 2]


class Shifted(nn.Sequential):
    def __init__(self, shift):
        super().__init__(*network())
        self.register_buffer("shift", torch.tensor(shift))


def stopped_and_continued(folder):
    def stop(progress):
        raise KeyError

    model = Shifted(1.0)
    with pytest.raises((KeyError, Stopped)):
        fit(model, checkpoint=folder, callback=stop, callback_every=3)
    is_as_built = torch.equal(weights_of(model), weights_of(network()))
    return is_as_built, float(fit(Shifted(2.0), checkpoint=folder).model.shift)


def test_no_other_process_keeps_unsaved_steps_or_its_own_buffers(both, tmp_path):
    assert succeeded(both(partial(stopped_and_continued, tmp_path))) == [(False, 1), (True, 1)]
