"""A model in service over weeks and years: what is trained when, who pays, and what is released."""

import json
import os
import random
import shutil
from contextlib import chdir
from datetime import UTC, date, datetime, timedelta

import pytest

from dplib import clock
from dplib.errors import InputError
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import Ledger
from dplib.privacy.statement import GATED
from dplib.release.folder import read_statement, verify
from dplib.stages.schedule import read_schedule
from tests.support import stages
from tests.support.workloads import write_csv

START = datetime(2030, 1, 7, 2, tzinfo=UTC)
VISITS = {
    "kind": "table",
    "path": "data/visits.csv",
    "unit": "patient",
    "numbers": {"dose": [-1, 1]},
    "label": "label",
    "classes": ["low", "high"],
    "population": 1000,
    "budget": {"epsilon": 10, "delta": 1e-5},
}
MAIN = {
    "dataset": "visits",
    "workload": "classification",
    "privacy": {"epsilon": 3, "delta": 1e-6},
    "training": {"steps": 10, "batch_size": 800, "learning_rate": 0.5},
}


class Service:
    """A workspace whose stages run as DVC runs them: `train` only if a dependency has changed."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.week, self._trained = folder, 0, None
        self.dataset, self.main = VISITS.copy(), MAIN.copy()
        folder.mkdir(exist_ok=True)
        (folder / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
        self._patch = monkeypatch

    def export(self, seed=None, without=(), is_flipped=False):
        draw = random.Random(self.week if seed is None else seed)
        doses = {f"p{number}": draw.uniform(-1, 1) for number in range(1000)}
        rows = (
            [patient, f"{dose:.3f}", ["low", "high"][(dose > 0) != is_flipped]]
            for patient, dose in doses.items()
            if patient not in without
        )
        write_csv(self.folder / "data/visits.csv", rows, "patient,dose,label")

    def run(self, week=None, evaluate=False, **keys):
        self.week = self.week if week is None else week
        self._patch.setattr(clock, "now", lambda: START + timedelta(weeks=self.week))
        self.main |= keys
        shutil.rmtree(self.folder / "out/fingerprint", ignore_errors=True)
        params = {"datasets": {"visits": self.dataset}, "experiments": {"main": self.main}}
        stages.prepare(self.folder, params)
        needs = ("out/fingerprint/main/train.json", "out/plan/train/main.json")
        if (now := [stages.read(self.folder, each) for each in needs]) != self._trained:
            stages.run(self.folder, "train")
            self._trained = now
        stages.run(self.folder, *["evaluate"] * evaluate, "release")
        return self

    def arrive(self, week, **changes):
        self.week = week
        self.export(**changes)
        return self.run()

    def charges(self, kind):
        ledger = Ledger(LedgerFile(self.folder / ".dplib/ledger.db"))
        return [each for each in ledger.charges() if each.cost.kind == kind]

    @property
    def weeks(self):
        days = (datetime.fromisoformat(each.created) for each in self.charges("training"))
        return [(day - START) // timedelta(weeks=1) for day in days]

    @property
    def statement(self):
        return read_statement(self.folder / "release/main")

    @property
    def receipt(self):
        return stages.read(self.folder, "out/release/main.json")

    @property
    def schedule(self):
        with chdir(self.folder):
            return read_schedule("main")


@pytest.fixture
def service(tmp_path, monkeypatch):
    made = Service(tmp_path, monkeypatch)
    made.export()
    return made


def test_three_years_of_exports_end_within_budget_with_a_model_on_every_day(service, dplib):
    weeks = (
        range(157) if os.environ.get("DPLIB_TEST_LONG") else sorted({*range(7), *range(0, 157, 13)})
    )
    served = [service.arrive(week).statement.id for week in weeks]
    assert service.weeks == [*range(0, 8 * 13, 13)]
    assert served == [service.charges("training")[min(week // 13, 7)].id for week in weeks]
    assert "no room" in service.schedule.describe()
    budget = json.loads(dplib("budget", "--json", cwd=service.folder))["datasets"]["visits"]
    assert budget["held_out"]["epsilon"] < budget["spent"]["epsilon"] <= 10
    assert (budget["spent"]["runs"], len(budget["checks"])) == (8, 7)
    assert verify(service.folder / "release/main")[1] <= 3


def test_trainings_fall_on_the_same_days_with_and_without_a_unit(tmp_path, monkeypatch):
    weeks = []
    for name, leaves in (("same", ()), ("erased", ("p1", "p2", "p3"))):
        service = Service(tmp_path / name, monkeypatch)
        for week in (0, 1, 12, 13, 14, 27):
            service.arrive(week, seed=0, without=leaves if week else ())
        weeks.append((service.weeks, service.statement.spent_before))
    assert weeks[0] == weeks[1]
    assert weeks[0][0] == [0, 13, 27]


def test_a_setting_retrains_and_a_new_files_name_or_a_spelt_out_default_does_not(service, dplib):
    first = service.run(retrain="never").arrive(1).statement.id
    shutil.move(service.folder / "data/visits.csv", service.folder / "data/may.csv")
    service.dataset |= {"path": "data/may.csv", "missing_ids": "skip"}
    assert service.run(500, seed=0).statement.id == first
    assert (
        json.loads(dplib("plan", "--json", cwd=service.folder))["experiments"]["main"]["charges"]
        == []
    )
    service.dataset |= {"split": {"seed": 1}}
    assert service.run(501).weeks == [0, 501]
    dplib("retrain", "main", cwd=service.folder)
    assert service.run(502).run(503).weeks == [0, 501, 502]


def test_a_renamed_column_keeps_the_model_also_when_more_data_follows(service):
    service.run()
    file, service.dataset["label"] = service.folder / "data/visits.csv", "outcome"
    file.write_text(renamed := file.read_text().replace("label", "outcome"))
    service.run(1)
    file.write_text(f"{renamed}q1,0.5,high\nq2,0.5,high\n")
    assert service.run(2).weeks == [0]


def test_an_interrupted_training_takes_newer_data_at_no_new_charge(service, monkeypatch):
    service.run()
    with monkeypatch.context() as patch:
        patch.setattr("dplib.training.trainer.Trainer.run", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            service.arrive(13)
    assert service.arrive(14).statement.id == service.charges("training")[1].id
    assert service.arrive(15).weeks == [0, 13]


def test_a_clearly_worse_model_is_not_promoted_and_the_verdict_is_drawn_once(service):
    good = service.run().statement
    service.arrive(1).run(training={"steps": 1, "learning_rate": 1e-9})
    for week in (2, 3):
        assert (service.statement, service.receipt["statement"]) == (good, None)
        assert "clearly worse" in service.receipt["not_promoted"]
        service.arrive(week)
    shutil.rmtree(service.folder / "release")  # as in a new clone
    assert service.run().statement == good
    [check] = service.charges("check")
    assert check.side.is_held_out
    forced = service.run(release={"promote": "always"}).statement
    assert (forced.id, forced.decisions) == (service.receipt["id"], check.cost.mechanisms)


def test_a_gate_is_judged_on_one_noised_draw_and_never_on_the_exact_figure(service):
    service.run(require={"accuracy": 0.7})  # with no evaluation to read
    assert GATED not in service.statement.not_covered
    failures = [service.run(require={"accuracy": {"at_most": 0.5}}).receipt for _ in range(2)]
    assert failures[0] == failures[1]
    assert failures[0]["gates"]["failed"][0].startswith("with noise, accuracy is ")
    assert len(service.charges("check")) == 1
    assert service.run(require={"nll": 0.01}).receipt["gates"]["failed"]


def test_an_exact_gate_stays_on_the_statement_once_it_is_removed(service):
    assert service.run(evaluate=True, require={"macro_f1": {"at_most": 0.1}}).receipt["gates"][
        "failed"
    ]
    assert GATED in service.run(require="none").statement.not_covered


def test_staleness_is_checked_weekly_and_retrains_once_the_model_has_got_worse(service):
    service.run(retrain="stale")
    for week in (0.5, 1, 1.5, 2, 30):
        service.arrive(week)
    assert (service.weeks, len(service.schedule.checks)) == ([0], 3)
    assert service.schedule.next_check == date(2030, 1, 7) + timedelta(weeks=31)
    service.arrive(30.5, is_flipped=True)
    assert service.weeks == [0]
    for week in (31, 32, 33):
        service.arrive(week, is_flipped=True)
    assert service.weeks == [0, 31]
    assert service.statement.id == service.charges("training")[1].id


def test_a_model_that_is_withheld_leaves_the_next_training_to_the_calendar(service, dplib):
    service.run(retrain="stale")
    dplib("retrain", "main", cwd=service.folder)
    service.run(1, require={"accuracy": {"at_most": 0.1}}).arrive(2)
    assert service.schedule.due == date(2030, 1, 7) + timedelta(weeks=14)


def test_a_model_is_never_checked_on_units_that_it_may_have_been_trained_on(service):
    (service.folder / "data/test.csv").write_text("patient,dose,label\nq,0.5,high\nr,-1,low\n")
    service.dataset["test_path"] = "data/test.csv"
    service.run()
    del service.dataset["test_path"]
    assert service.run(1).weeks == [0, 1]


def test_records_without_ids_pay_for_a_decision_only_when_a_model_is_first_judged(service):
    del service.dataset["unit"]
    service.run(require={"accuracy": 0.7})
    [training], [check] = service.charges("training"), service.charges("check")
    assert 3 * check.cost.divergence(3.4) <= training.cost.divergence(3.4)
    service.run(evaluate=True, require={"nll": 5})
    assert (service.charges("check"), GATED in service.statement.not_covered) == ([check], True)


def test_two_data_sets_on_one_account_each_get_a_model_of_their_own(service):
    shutil.copy(service.folder / "data/visits.csv", service.folder / "data/south.csv")
    service.export(without=["p1", "p2", "p3"])
    datasets = {"visits": VISITS, "south": VISITS | {"path": "data/south.csv"}}
    experiments = {"main": MAIN, "south": MAIN | {"dataset": "south"}}
    stages.prepare(service.folder, {"datasets": datasets, "experiments": experiments})
    for name in experiments:
        stages.run(service.folder, "train", name=name)
    assert len(service.charges("training")) == 2


def test_new_data_never_writes_a_release_again(service):
    def written():
        return (service.folder / "release/main/statement.json").stat().st_mtime_ns

    service.run()
    first = written()
    service.arrive(1)
    assert written() == first


def test_a_renamed_data_set_keeps_its_model_though_the_data_has_changed(service):
    service.run().export(without=["p1", "p2", "p3"])
    experiments = {"main": MAIN | {"dataset": "clinic"}}
    stages.prepare(service.folder, {"datasets": {"clinic": VISITS}, "experiments": experiments})
    shutil.move(service.folder / "data/visits.csv", service.folder / "data/may.csv")
    datasets = {"clinic": VISITS | {"path": "data/may.csv"}}
    stages.prepare(service.folder, {"datasets": datasets, "experiments": experiments})
    stages.run(service.folder, "train")
    assert service.weeks == [0]


def test_a_second_data_set_at_the_same_path_does_not_take_the_firsts_model(service):
    service.run().export(seed=1)
    experiments = {"main": MAIN, "other": MAIN | {"dataset": "other"}}
    datasets = {"visits": VISITS, "other": VISITS | {"other_classes": "skip"}}
    stages.prepare(service.folder, {"datasets": datasets, "experiments": experiments})
    stages.run(service.folder, "train", name="other")
    assert service.weeks == [0, 0]


def test_a_renamed_data_set_keeps_its_model_beside_another_reading_of_its_files(service):
    other = VISITS | {"split": {"seed": 1}}
    for name in ("visits", "renamed"):
        datasets, experiments = {name: VISITS, "other": other}, {"main": MAIN | {"dataset": name}}
        stages.prepare(service.folder, {"datasets": datasets, "experiments": experiments})
        stages.run(service.folder, "train")
        service.export(seed=1)
    assert len(service.weeks) == 1


def test_checks_that_have_had_their_share_give_way_to_the_calendar(service, monkeypatch):
    monkeypatch.setattr("dplib.stages.staleness._CHECKS", 8)
    service.run(retrain="stale")
    for week in (1, 2, 3, 4, 5):
        service.arrive(week)
    assert 0 < len(service.schedule.checks) <= 8 - 6  # the first check counts as six
    assert service.schedule.next_check is None
    assert service.arrive(13).weeks == [0, 13]


def test_a_warm_start_states_its_whole_chain_and_ends_it_within_the_budget(service):
    service.run(warm_start=True)
    chains = [service.statement, *(service.arrive(week).statement for week in (13, 26))]
    ids = [each.id for each in service.charges("training")]
    assert [each.id for each in chains[2].ancestors] == ids[:2]
    assert [each.epsilon for each in chains] == pytest.approx([3, 6, 9], rel=0.01)
    assert verify(service.folder / "release/main")[1] == pytest.approx(chains[2].epsilon)
    assert stages.read(service.folder, "out/train/main/run.json")["epsilon"] == chains[2].epsilon
    start = (service.folder / "out/train/main/initial.safetensors").read_bytes()
    assert Ledger(LedgerFile(service.folder / ".dplib/ledger.db")).charge_for(start).id == ids[1]
    assert service.arrive(27).statement == chains[2]

    file = service.folder / "release/main/statement.json"
    stated = json.loads(file.read_text())
    file.write_text(json.dumps(stated | {"ancestors": stated["ancestors"][1:]}))
    with pytest.raises(InputError, match="fails verification"):
        verify(file.parent)
    file.write_text(json.dumps(stated))
    assert service.arrive(39).statement.ancestors == ()  # a fourth link would come to 12


def test_a_search_is_gated_and_promoted_with_noise_and_each_warm_start_pays_for_its_own(service):
    search = {"training.learning_rate": [0.1, 0.5]}
    service.run(warm_start=True, search=search, require={"accuracy": 0.1}).arrive(13)
    for link in service.statement.links():
        assert (len(link.search.trials), link.epsilon) == (2, pytest.approx(3, rel=0.01))
    assert verify(service.folder / "release/main")[1] == pytest.approx(6, rel=0.01)
    paid = [each.cost.mechanisms[0].statistic.split()[-1] for each in service.charges("check")]
    assert paid == ["search", "gates", "search", "gates", "promotion"]
    assert GATED not in service.statement.not_covered


def test_plan_says_how_long_the_budget_lasts_and_offers_an_epsilon_that_lasts_longer(
    service, dplib
):
    def planned(**privacy):
        main = MAIN | ({"privacy": privacy} if privacy else {})
        params = {"datasets": {"visits": VISITS}, "experiments": {"main": main}}
        (service.folder / "params.yaml").write_text(json.dumps(params))
        found = json.loads(dplib("plan", "--json", "--years", 5, cwd=service.folder))
        return found["experiments"]["main"]["lifetime"]

    first = planned()
    assert date.fromisoformat(first["until"]) == clock.today() + 8 * timedelta(weeks=13)
    offer = {key: first["wanted"][key] for key in ("epsilon", "delta")}
    assert 21 <= 1 + planned(**offer)["trainings"] <= 25


@pytest.mark.parametrize(
    ("keys", "dataset", "remedy"),
    [
        ({"retrain": "3m"}, {}, "like 30d or 13w"),
        ({"retrain": True}, {}, "like 30d or 13w"),
        ({"retrain": "Stale"}, {"test_path": "data/test.csv"}, "give a period"),
        ({"retrain": "stale"}, {"unit": None}, "their ids in `unit`"),
    ],
)
def test_a_schedule_that_cannot_be_kept_is_refused(service, keys, dataset, remedy):
    service.dataset = {key: value for key, value in (VISITS | dataset).items() if value}
    with pytest.raises(InputError, match=remedy):
        service.run(**keys)
