"""A paid search, on the real stages: what is noised, what is charged, and what chooses."""

import json
import math
import shutil
from collections import Counter
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from unittest.mock import Mock

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant

from dplib.errors import InputError
from dplib.ledger.sides import histories
from dplib.params.loading import Params
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.statement import SCORES, TRIALS
from dplib.privacy.stream import SecretStream
from dplib.release.folder import verify
from dplib.stages.plan import planned
from dplib.stages.planning import Training
from dplib.training import checkpoints, executor
from dplib.training.trainer import Trainer
from dplib.workloads.classification.arrays import TableWorkload
from dplib.workspace.ledgers import open_ledger
from tasks.tracker import open_tracker
from tests.support import stages
from tests.support.workloads import WORKLOADS, write_visits

TABLE = WORKLOADS["table"]
RATES, STEPS = [0.01, 0.1, 1.0], 4
SEARCH = {"training.learning_rate": RATES}
# Steps that take every unit are priced at once, by a closed form.
TRAINING = {"steps": STEPS, "batch_size": 1000, "clip_norm": 0.5, "optimizer": "sgd"}
PRIVACY = {"epsilon": 3, "delta": 1e-6}


def lay_out(folder, case=TABLE, dataset=None, **keys):
    params = case.params(**{"search": SEARCH, "training": TRAINING, "privacy": PRIVACY} | keys)
    params["datasets"]["records"] |= dataset or {}
    return stages.lay_out(folder, case, params)


def charges_in(folder):
    with chdir(folder):
        return open_ledger(planned()).charges()


def epsilon_of(entries, delta):
    accountant = PLDAccountant(value_discretization_interval=2e-3)
    for each in entries:
        step = GaussianDpEvent(each["noise_multiplier"])
        if each["sample_rate"] < 1:
            step = PoissonSampledDpEvent(each["sample_rate"], step)
        accountant.compose(step, each["steps"])
    return accountant.get_epsilon(delta)


@dataclass
class Tape:
    """Each noised sum's name, multiplier and exact value, and each step's learning rate."""

    sums: list = field(default_factory=list)
    rates: list = field(default_factory=list)
    noise: list = field(default_factory=list)  # the first value drawn for each sum

    def named(self, name):
        return [total for each, _, total in self.sums if each == name]


class KilledError(Exception):
    pass


@contextmanager
def taping(kill_at=None):
    tape, privatize, step = Tape(), GaussianSum.privatize, Trainer.step

    def listen(mechanism, clipped_sum, stream):
        name = next(iter(clipped_sum))
        exact = float(clipped_sum[name].flatten()[0])
        tape.sums.append((name, mechanism.noise_multiplier, exact))
        noised = privatize(mechanism, clipped_sum, stream)
        drawn = float(noised[name].flatten()[0]) * mechanism.expected_batch_size - exact
        tape.noise.append(drawn / (mechanism.noise_std or 1))
        return noised

    def stepping(trainer):
        if len(tape.rates) == kill_at:
            raise KilledError
        tape.rates.append(trainer.optimizer.training.learning_rate)
        step(trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GaussianSum, "privatize", listen)
        patch.setattr(Trainer, "step", stepping)
        patch.setattr(checkpoints, "_LEAST_INTERVAL", 0 if kill_at else 1e9)
        patch.setattr(checkpoints, "_MOST_OVERHEAD", 1e9)
        yield tape


def entry_of(statement, statistic):
    [entry] = (each for each in statement["mechanisms"] if each["statistic"] == statistic)
    return entry


def squared_mu(entries):
    return sum(each["steps"] / each["noise_multiplier"] ** 2 for each in entries)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """A released search whose steps sample the units, with all that it noised."""
    training = TRAINING | {"batch_size": 24}
    folder = lay_out(tmp_path_factory.mktemp("searched"), training=training)
    with taping() as tape:
        stages.run(folder, "train", "release")
    return folder, tape, stages.read(folder, "release/main/statement.json")


def test_dp_accounting_recomputes_the_total_of_a_search(searched):
    folder, _, statement = searched
    assert 2.95 < epsilon_of(statement["mechanisms"], 1e-6) <= statement["epsilon"] <= 3
    assert verify(folder / "release/main")[1] == statement["epsilon"]


def test_the_statement_of_a_search_lists_every_sum_that_was_noised(searched):
    _, tape, statement = searched
    stated = [e["noise_multiplier"] for e in statement["mechanisms"] for _ in range(e["steps"])]
    assert sorted(multiplier for _, multiplier, _ in tape.sums) == sorted(stated)
    steps = [entry_of(statement, name)["steps"] for name in (None, TRIALS, SCORES)]
    assert steps == [STEPS, len(RATES) * STEPS, len(RATES) + 1]
    assert len({round(each, 5) for each in tape.noise}) > len(stated) - 2  # no noise is reused


def test_a_search_is_one_training_and_the_held_out_units_pay_for_its_scores(searched):
    folder, _, statement = searched
    charges = charges_in(folder)
    assert [each.cost.kind for each in charges] == ["training", "check"]
    [[paid]] = histories(charges, charges[0].side._replace(is_held_out=True))
    assert [each.model_dump() for each in paid.cost.mechanisms] == statement["mechanisms"][-1:]
    assert charges[0].cost.epsilon == statement["epsilon"]
    stages.run(folder, "train")
    assert charges_in(folder) == charges


def test_the_final_run_takes_the_listed_rate_with_the_lowest_noised_score(searched):
    folder, tape, statement = searched
    run, search = stages.read(folder, "out/train/main/run.json"), statement["search"]
    scores = [trial["score"] for trial in search["trials"]]
    rate = search["chosen"]["training.learning_rate"]
    assert scores[RATES.index(rate)] == min(scores)
    final, trials = (entry_of(statement, name)["noise_multiplier"] for name in (None, TRIALS))
    assert tape.rates[::STEPS] == pytest.approx([*(r * final / trials for r in RATES), rate])
    assert (run["training"]["learning_rate"], run["choice"]) == (rate, search)
    card = (folder / "release/main/README.md").read_text()
    assert f"A search chose training.learning_rate {rate:g} among 3" in card


@pytest.mark.parametrize("dropped", [TRIALS, SCORES])
def test_verify_misses_no_entry_of_a_search(searched, dropped, tmp_path):
    folder, _, statement = searched
    release = shutil.copytree(folder / "release/main", tmp_path / "release")
    kept = [each for each in statement["mechanisms"] if each["statistic"] != dropped]
    (release / "statement.json").write_text(json.dumps(statement | {"mechanisms": kept}))
    with pytest.raises(InputError, match="do not pay for the search"):
        verify(release)


def test_the_trials_are_in_the_report_and_are_child_runs(searched):
    folder, _, statement = searched
    stages.run(folder, "diagnose", "evaluate", "report", "track")
    with chdir(folder), open_tracker() as tracker:
        [parent] = tracker.tagged("training_id", statement["id"])
        children = tracker.tagged("mlflow.parentRunId", parent.info.run_id)
    found = {
        float(each.data.params["training.learning_rate"]): each.data.metrics["search/score"]
        for each in children
    }
    scores = [trial["score"] for trial in statement["search"]["trials"]]
    assert (len(children), found) == (3, dict(zip(RATES, scores, strict=True)))
    page = (folder / "out/report/index.html").read_text()
    assert all(f"{score:.4f}" in page for score in scores)
    assert "Too few units are held out for a search" in page


def test_one_held_out_unit_moves_each_score_by_at_most_a_half(tmp_path, monkeypatch):
    losses = iter([[0.3, 0.3], [0.3, 0.3, 1e9], [0.3, 0.3, -1e9], [0.3, 0.3, math.nan]])
    monkeypatch.setattr(TableWorkload, "service_losses", lambda *_: np.array(next(losses)))
    search = {"training.clip_norm": [1, 2, 3, 4]}
    folder = lay_out(tmp_path, search=search, training=TRAINING | {"optimizer": "adam"})
    with taping() as tape:
        stages.run(folder, "train", "release")
    without, *others = tape.named("score")
    assert [each - without for each in others] == pytest.approx([0.5, -0.5, 0.5])
    assert len(set(tape.rates)) == 1  # Adam's rate is not scaled
    run = stages.read(folder, "out/train/main/run.json")
    chosen = run["choice"]["chosen"]["training.clip_norm"]
    assert run["mechanism"]["clip_norm"] == chosen
    assert f"gradient to norm {chosen:g}," in (folder / "release/main/README.md").read_text()


@pytest.mark.parametrize("rule", ["fixed", "quantile"])
def test_a_federated_search_runs_rounds_and_pays_for_every_sum(tmp_path, monkeypatch, rule):
    local_training = Mock(wraps=executor.train_locally)
    monkeypatch.setattr(executor, "train_locally", local_training)
    training = {"steps": 1, "batch_size": 1000, "optimizer": "sgd", "threshold": rule}
    search = {"training.clip_norm": [0.1, 1]}
    folder = lay_out(tmp_path, search=search, training=training, federated={"local_steps": 2})
    with taping() as tape:
        stages.run(folder, "train", "release")
    clients = Counter(call.args[0].unit for call in local_training.call_args_list)
    assert {*clients.values()} == {3}  # in both trials, and in the final run
    statement, epsilon = verify(folder / "release/main")
    assert (statement.federation.server, statement.histogram_steps) == ("trusted", 0)
    entries = [each.model_dump() for each in statement.mechanisms]
    assert sum(z**-2 for _, z, _ in tape.sums) == pytest.approx(squared_mu(entries))
    assert epsilon_of(entries, 1e-6) == pytest.approx(epsilon, abs=0.01)
    assert 2.99 < epsilon <= 3


def test_the_error_of_a_score_follows_the_held_out_records_and_not_the_simulated_clients():
    def score_error(**keys):
        params = TABLE.params(search=SEARCH, training=TRAINING, privacy=PRIVACY, model={}, **keys)
        dataset = params["datasets"]["records"]
        del dataset["unit"], dataset["budget"]
        dataset |= {"public": True, "population": 4000}
        return Training(Params.model_validate(params), "main", lambda: None).run.search.score_error

    assert score_error(federated={"clients": 20}) == pytest.approx(score_error(), rel=0.1)


@pytest.mark.parametrize("key", ["training.clip_norm", "training.learning_rate"])
def test_a_search_depends_on_public_records_only_if_its_rule_reads_them(key):
    params = TABLE.params(search={key: [0.1, 1]}, training={"batch_size": 1000}, federated={})
    params["datasets"]["records"]["public_path"] = "data/public.csv"
    training = Training(Params.model_validate(params), "main", lambda: None)
    assert training.experiment.reads_public(training.dataset) == (training.plan.rule == "dp_lac")


def test_the_noised_scores_choose_and_not_the_exact_ones(tmp_path, monkeypatch):
    """The first candidate is far the best, and the noise of the second's score says otherwise."""
    losses, pushes = iter([0.0, 1.0, 1.0]), iter([0, -1e3, 0])
    monkeypatch.setattr(TableWorkload, "service_losses", lambda *_: np.full(8, next(losses)))
    add_noise = SecretStream.add_noise_by_name

    def push(stream, tensors, deviation):
        add_noise(stream, tensors, deviation)
        if "score" in tensors:
            tensors["score"] += deviation * next(pushes)

    monkeypatch.setattr(SecretStream, "add_noise_by_name", push)
    stages.run(lay_out(tmp_path), "train")
    assert stages.read(tmp_path, "out/train/main/run.json")["training"]["learning_rate"] == RATES[1]


def test_a_diverged_trial_scores_the_cap_and_loses(tmp_path):
    search = {"training.weight_decay": [1e30, 0]}
    stages.run(lay_out(tmp_path, search=search), "train")
    choice = stages.read(tmp_path, "out/train/main/run.json")["choice"]
    assert (choice["trials"][0]["score"], choice["trials"][0]["diverged"]) == (1, True)
    assert choice["chosen"] == {"training.weight_decay": 0}


def test_a_killed_search_draws_nothing_twice_and_pays_once(tmp_path):
    """It is killed within a trial, between two, and in the final run. It pays for statistics."""
    folder = lay_out(tmp_path, WORKLOADS["regression"], search={"training.momentum": [0, 0.9]})
    sums = []
    for steps in (2, STEPS - 2, STEPS + 1):
        with taping(kill_at=steps) as tape, pytest.raises(KilledError):
            stages.run(folder, "train")
        sums += tape.sums
    with taping() as tape:
        stages.run(folder, "train", "release")
    entries = stages.read(folder, "release/main/statement.json")["mechanisms"]
    stated = [each["noise_multiplier"] for each in entries for _ in range(each["steps"])]
    assert sorted(multiplier for _, multiplier, _ in sums + tape.sums) == sorted(stated)
    final, *statistics, trials, scores = (each["steps"] for each in entries)
    assert (final, set(statistics), trials, scores) == (STEPS, {1}, 2 * STEPS, 3)
    assert [each.cost.kind for each in charges_in(folder)] == ["training", "check"]


def test_a_search_begins_again_under_its_charge_if_the_held_out_units_change(tmp_path):
    write_visits(tmp_path / "data/test.csv", units=10)
    folder = lay_out(tmp_path, dataset={"test_path": "data/test.csv"})
    with taping(kill_at=STEPS + 1), pytest.raises(KilledError):
        stages.run(folder, "train")
    write_visits(folder / "data/test.csv", units=12)
    stages.prepare(folder, json.loads((folder / "params.yaml").read_text()))
    with taping() as tape:
        stages.run(folder, "train")
    assert len(tape.named("score")) == len(RATES)
    [charge] = charges_in(folder)  # a unit may be in both files, so it counts in full for all
    assert charge.side is None
    assert 2.99 < epsilon_of([each.model_dump() for each in charge.cost.mechanisms], 1e-6) <= 3.01


def test_repeats_each_search_and_a_twin_searches_without_noise(tmp_path, dplib):
    params = TABLE.params(search=SEARCH, training=TRAINING, privacy=PRIVACY, repeats=2)
    params["experiments"]["plain"] = {"extends": "main", "privacy": "none", "repeats": 1}
    folder = stages.lay_out(tmp_path, TABLE, params)
    plan = json.loads(dplib("plan", "--json", cwd=folder))["experiments"]["main"]
    with taping() as tape:
        stages.run(folder, "train", name="plain")
    assert {multiplier for _, multiplier, _ in tape.sums} == {0}
    assert tape.rates[::STEPS][:-1] == RATES
    stages.run(folder, "train")
    paid = [each.cost.epsilon for each in charges_in(folder) if each.cost.kind == "training"]
    assert paid == [each["epsilon"] for each in plan["charges"]] == [plan["epsilon"]] * 2
    assert len(plan["search"]["candidates"]) == len(RATES)


@pytest.mark.parametrize("name", sorted(WORKLOADS.keys() - {"table", "regression"}))
def test_every_workload_can_search(name, tmp_path):
    training = {"steps": 1, "batch_size": 1000}
    folder = lay_out(
        tmp_path, WORKLOADS[name], search={"training.ema": [0, 0.5]}, training=training
    )
    with taping() as tape:
        stages.run(folder, "train")
    run = stages.read(folder, "out/train/main/run.json")
    assert [trial["diverged"] for trial in run["choice"]["trials"]] == [False, False]
    entries = [each.model_dump() for each in charges_in(folder)[0].cost.mechanisms]
    assert sum(z**-2 for _, z, _ in tape.sums) == pytest.approx(squared_mu(entries))
    assert 2.99 < run["epsilon"] <= 3
