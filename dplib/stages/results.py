"""Gather what the stages wrote, write the HTML report from it, and print a summary."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from dplib.errors import InputError
from dplib.files import read_json, write_file, write_json
from dplib.ledger.charges import Balance
from dplib.params.loading import Params
from dplib.release.folder import STATEMENT
from dplib.report.claims import Judgement, judge_claims
from dplib.report.descriptions import describe_budget, describe_training
from dplib.report.results import (
    Arms,
    DatasetResult,
    ExperimentResult,
    Result,
    Service,
    Spent,
    report_of,
)
from dplib.report.scores import describe_attack, describe_worst
from dplib.report.studies import flat_settings
from dplib.results.diagnostics import Diagnostics
from dplib.results.evaluation import Fairness, Membership, Robustness
from dplib.stages.monitor import monitor, read_history, read_services
from dplib.stages.plan import planned
from dplib.stages.predict import outcomes
from dplib.stages.restore import restore
from dplib.stages.trained import read_receipt, read_run
from dplib.stages.unreadable import unreadable_datasets, why_held_back
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import open_ledger
from dplib.workspace.paths import RELEASES, REPORT, TRACKED, UNFINISHED, home, out


class Finished(NamedTuple):
    """`unfinished` says of each experiment that is missing from `experiments` why it is."""

    datasets: dict[str, DatasetResult]
    experiments: Arms
    unfinished: dict[str, str]
    services: Mapping[str, Service] = MappingProxyType({})  # of finished experiments and others
    claims: Sequence[Judgement] = ()


def finished() -> Finished:
    """What the last report was made from. An unfinished experiment's files may be of any age."""
    params, unfinished = planned(), read_json(UNFINISHED) if UNFINISHED.exists() else {}
    experiments = experiment_results(params, unfinished)
    services, claims = read_services(params), judge_claims(params.claims, experiments)
    return Finished(dataset_results(params), experiments, unfinished, services, claims)


def dataset_results(params: Params) -> dict[str, DatasetResult]:
    """The quality counts and the budget of each data set that was read."""
    ledger, results = open_ledger(params), {}
    for name in params.datasets:
        if (quality := out("ingest", name) / "quality.json").is_file():
            account = account_of(params, name)
            ledger.declare(account)  # a lowered budget is recorded even when nothing is trained
            balance = ledger.balance(account)
            summary, course = balance.summary(account), _course(balance)
            results[name] = DatasetResult(name, read_json(quality), summary, course)
    return results


def _course(balance: Balance) -> list[Spent]:
    """The totals after each private charge. They need not be sums, so the ledger gives each."""
    course, has_checks = [], False
    for number, charge in enumerate(balance.charges, 1):
        if balance.limit and charge.cost.mechanisms:
            then = replace(balance, charges=balance.charges[:number])
            has_checks |= charge.cost.kind == "check"
            training, held_out = (
                max(balance.limit.total(costs).epsilon for costs in then.paid_by(side))
                for side in (False, True)
            )
            time = datetime.fromisoformat(charge.created)
            course.append(Spent(time, training, held_out if has_checks else None))
    return course


def _other_releases(results: Finished) -> list[str]:
    """The folders in release/ that hold none of these results, as after a rename."""
    current = {each.name for each in results.experiments if released(each, Path())}
    current |= results.services.keys()
    folders = (file.parent for file in RELEASES.glob(f"[!.]*/{STATEMENT}"))
    return sorted(folder.as_posix() for folder in folders if folder.name not in current)


def released(result: Result, workspace: Path) -> bool:
    """Whether release/NAME in `workspace` is this very training's."""
    path = workspace / RELEASES / result.name / STATEMENT
    own = result.statement.id if result.statement else result.run.id
    return path.is_file() and read_json(path)["id"] == own


def experiment_results(params: Params, but: Collection[str] = ()) -> Arms:
    """The experiments of params.yaml. Folders left by removed ones are passed over."""
    return [_result(params, name) for name in params.experiments if name not in but]


def _result(params: Params, name: str) -> Result:
    experiment, run, receipt = params.experiments[name], read_run(name), read_receipt(name)
    dataset, files = params.datasets[experiment.dataset], _files("evaluate", name)
    attack = files["membership"] and Membership(**files["membership"])
    if files["scores"].get("has_newer_data") and (kept := read_history(name).attack):
        attack = kept.found if kept.training == run.id else None
    return ExperimentResult(
        name=name,
        dataset=experiment.dataset,
        study=experiment.study,
        run=run,
        settings=flat_settings(dataset, experiment),
        gates=receipt.gates,
        statement=receipt.statement,
        to_confirm=dataset.to_confirm,
        not_promoted=receipt.not_promoted,
        diagnostics=Diagnostics(**_files("diagnose", name)),
        metrics=files["metrics"],
        scores=report_of(run).SCORES(**files["scores"], examples=files["examples"]),
        membership=attack,
        fairness=[Fairness(**each) for each in files["fairness"] or ()],
        robustness=[Robustness(**each) for each in files["robustness"] or ()],
    )


def _files(stage: str, name: str) -> dict[str, Any]:
    return {file.stem: read_json(file) for file in out(stage, name).glob("*.json")}


def print_summary(results: Finished) -> None:
    """A few lines for each experiment and each budget."""
    datasets, experiments, unfinished, services, claims = results
    for result in experiments:
        print(
            f"\n{result.name}: {describe_training(result.run)}\n  {result.report.summary(result)}"
        )
        if result.fairness:
            print(f"  {describe_worst(result)}")
        if result.robustness:
            print(f"  {describe_attack(result)}")
        for warning in result.warnings:
            print(f"  Warning: {warning}")
        if failed := "; ".join(result.gates.failed):
            print(f"  Gates failed{', so it is withheld' if result.is_private else ''}: {failed}")
            if released(result, home()):
                print(f"  {RELEASES / result.name} still holds it, from before that gate was set")
        elif result.gates.required:
            print(f"  Gates passed: {', '.join(result.gates.required)}")
        if result.statement and released(result, home()):
            print(f"  Release: {RELEASES / result.name} (epsilon {result.statement.epsilon:g})")
        elif result.is_private and result.to_confirm:
            print(
                f"  Not released yet. Check that anyone may know {', '.join(result.to_confirm)}, "
                "remove `unconfirmed` from params.yaml, and run again, which costs nothing"
            )
        elif result.not_promoted:
            print(f"  Withheld: {result.not_promoted}")
        elif result.statement:
            is_copy = home() != Path.cwd().resolve()
            remedy = "dvc exp apply, then dvc repro" if is_copy else "dvc repro"
            print(f"  It is not in {RELEASES / result.name}; to put it there: {remedy}")
        _print_service(services.get(result.name), result)
    for name, why in unfinished.items():
        print(f"\n{name}: {why}")
        _print_service(services.get(name), None)
    print()
    for claim in claims:
        print(f"Claim {claim.name}: {claim.describe()}")
    if others := _other_releases(results):
        print(f"Earlier releases, not of these results: {', '.join(others)}")
    for outcome in outcomes():
        print(outcome)
    for name, dataset in datasets.items():
        print(f"Budget of {name}: {describe_budget(dataset.budget)}")
    print(f"Report: {REPORT}")


def _print_service(service: Service | None, result: Result | None) -> None:
    """What the lines on a result leave unsaid. A first training on public data needs none."""
    if not service:
        return
    is_same = bool(result and result.run.id == service.version.id)
    if not (is_same and len(service.history.versions) == 1):
        print(f"  In service in {RELEASES / service.name}: {service.describe()}")
    elif service.is_public:
        return
    is_news = not is_same or service.history.problem or any(x.is_week for x in service.points)
    for line in (is_news and service.describe_latest(), service.describe_schedule()):
        if line:
            print(f"  {line}")


def write_report(unfinished: Mapping[str, str]) -> Finished:
    """`unfinished` says of each experiment that a flow did not finish why it has no results."""
    from dplib.report.page import render  # slow to load, and only this function needs it

    TRACKED.unlink(missing_ok=True)
    held = {name: why for name in planned().experiments if (why := why_held_back(name))}
    write_json(UNFINISHED, held | dict(unfinished))
    restore(but=unfinished)  # DVC may run that stage after this one
    results = finished()
    monitor(planned(), results.experiments, results.datasets)
    results = results._replace(services=read_services(planned()))
    page = render(*results[:3], _other_releases(results), results.services, results.claims)
    write_file(REPORT, page.encode())
    return results


def check_outcome(results: Finished) -> None:
    """Call it last, so that a failure is on record. DVC runs the stage again until it passes."""
    problems = [
        f"the data set {name} cannot be read, so the experiments that need it wait: {why}"
        for name, why in unreadable_datasets(planned()).items()
    ]
    problems += [each.text for each in outcomes() if each.has_failed]
    if failed := [f"\n  {e.name}: {why}" for e in results.experiments for why in e.gates.failed]:
        problems.append(
            f"a gate failed, and any earlier release stays in place:{''.join(failed)}\n"
            "Improve the model, or change its `require`, which does not train again"
        )
    if problems:
        sys.stdout.flush()  # so that a log ends with the error
        raise InputError("\n".join(problems))
