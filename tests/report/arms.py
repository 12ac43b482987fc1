"""Made-up results, in the shape of a real one."""

import math
import re
from dataclasses import replace

from dplib.params.loading import Params
from dplib.report.studies import flat_settings
from dplib.results.evaluation import Estimate, Fairness, Group, Robustness, Subset
from dplib.results.run import RunRecord

IMAGES = {"kind": "images", "path": "data/x.npz", "shape": [8, 8], "classes": ["a", "b"]}
NAMES = ("_<b>big</b>", "$small^{$")


def text_of(page):
    return " ".join(re.sub("<.*?>", " ", page).split())


def changed(model, **fields):
    return model.model_copy(update=fields)


def with_diagnostics(result, **fields):
    return replace(result, diagnostics=changed(result.diagnostics, **fields))


def estimate(value):
    return Estimate(value=value, low=value - 0.02, high=value + 0.02)


def part(accuracy, records=100):
    figures = {"accuracy": accuracy, "nll": 1 - accuracy, "adversarial_accuracy": accuracy / 2}
    figures = {key: estimate(value) for key, value in figures.items()}
    return Subset(units=records, records=records, too_small=records < 20, figures=figures)


def group(name, accuracy, records, **fields):
    return Group(**dict(part(accuracy, records)) | {"name": name, "share": 0.01} | fields)


def fairness(big, small, ratio):
    groups = [
        group(name, accuracy, records, share=records / 400, **ratio)
        for name, accuracy, records in zip(NAMES, (big, small), (300, 100), strict=True)
    ]
    worst = {"worst": NAMES[small < big], "worst_value": min(big, small), "gap": abs(big - small)}
    return Fairness(
        metric="accuracy",
        groupings={"class": {"groups": groups} | worst},
        long_tail={"lowest_tenth": part(small), "rest": part(big)},
    )


def robustness(clean):
    points = [dict(estimate(clean / (1 + each))) | {"radius": each / 10} for each in (0.5, 1, 2, 4)]
    curve = {"norm": "linf", "attack": "pgd", "radius": 0.1, "points": points}
    return Robustness(metric="accuracy", records=9, clean=estimate(clean), curves=[curve])


def made_up(real, name, noise=None, big=0.9, small=0.8, data=None, **keys):
    """An arm with sigma_n `noise`, whose three repeats put the small group a point apart."""
    dataset = {"kind": "two_patch", "public": True, "public_records": 9} | (data or {})
    privacy = {"noise_multiplier": 100 * noise, "delta": 1e-5} if noise else "none"
    given = {"dataset": "d", "workload": "classification", "privacy": privacy} | keys
    params = Params.model_validate({"datasets": {"d": dataset}, "experiments": {"e": given}})
    settings = flat_settings(params.datasets["d"], params.experiments["e"])
    training = params.experiments["e"].training.model_dump()
    mechanism = {"clip_norm": 2, "sample_rate": 1, "steps": training["steps"]}
    run = real.run.model_dump() | {"training": training, "federated": None, "method": {}}
    run |= {"mechanism": noise and mechanism | {"noise_multiplier": 100 * noise}}
    run |= {"expected_batch_size": 200, "epsilon": noise and 1 / math.sqrt(noise)}
    ratio = {"feature_to_noise_ratio": settings["feature_norm"] / noise} if noise else {}
    return replace(
        with_diagnostics(real, thresholds=[]),
        name=name,
        study="s",
        dataset=str(data),
        settings=settings,
        run=RunRecord(**run),
        statement=real.statement if noise else None,
        scores=changed(real.scores, confusion=[[9, 1], [2, 8]], headline=None, rarest=None),
        metrics=real.metrics | {"accuracy_mean": big, "accuracy_sd": 0.01},
        fairness=[fairness(big, small + shift, ratio) for shift in (0, -0.01, 0.01)],
        robustness=[robustness(big)] * 3,
    )
