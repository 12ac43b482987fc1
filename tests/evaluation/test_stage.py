from contextlib import chdir
from dataclasses import replace

import polars as pl
import pytest

from dplib.stages.plan import planned
from dplib.stages.trained import ExperimentContext
from tests.support import stages
from tests.support.workloads import MARKER_ID, WORKLOADS


def with_groups(case):
    """The case with two groups in a side table: one of halves, and one that is as good as an id."""
    unit = case.dataset["unit"]

    def write(path):
        case.write(path, units=60)
        units = pl.read_csv(path).select(unit).unique().sort(unit)
        half = (pl.int_range(pl.len()) % 2).cast(pl.String)
        units.with_columns(half=half, alias=pl.col(unit)).write_csv(path.with_name("groups.csv"))

    keys = {"group": ["half", "alias"], "group_path": "data/groups.csv", "population": 60}
    keys["split"] = {"test_fraction": 0.4}
    return replace(case, write=write, dataset=case.dataset | keys)


@pytest.mark.parametrize("name", ["diffusion", "synthesis", "generation", "classification"])
def test_every_repeat_is_scored_by_group_with_the_metrics_that_were_announced(
    name, tmp_path, monkeypatch
):
    monkeypatch.setattr("dplib.workloads.synthesis.network.CROWD", 40)  # of which 10 are scored
    case = with_groups(WORKLOADS[name])
    clipping_only = {"steps": 2, "batch_size": 8, "clip_norm": 1e-3, "keep_clipping": True}
    params = case.params(privacy="none", training=clipping_only, repeats=2)
    main = params["experiments"]["main"]
    main["evaluation"] = main["evaluation"] | {"fairness": {"least_units": 2, "gradient_units": 3}}
    if name == "diffusion":
        main["evaluation"]["robustness"] = {"records": 8, "steps": 2}
    stages.run(stages.lay_out(tmp_path, case, params), "train", "evaluate")
    metrics, fairness, robustness = (
        stages.read(tmp_path, f"out/evaluate/main/{file}.json")
        for file in ("metrics", "fairness", "robustness")
    )

    with chdir(tmp_path):
        context = ExperimentContext(planned(), "main")
        announced = context.workload().metric_names(context.dataset, context.experiment.evaluation)
    expected = {f"{metric}{suffix}" for metric in announced for suffix in ("", "_mean", "_sd")}
    if fairness[0]["groupings"]["group:half"]["is_one_label"]:
        expected = {key for key in expected if not key.startswith(("demographic", "equalized"))}
    assert {key for key in metrics if metrics[key] is not None} == expected | {"repeats"}
    assert MARKER_ID not in str(fairness)
    assert len(fairness) == 2
    for group in fairness[1]["groupings"]["group:half"]["groups"]:
        for gradients in (group["initial_gradients"], group["trained_gradients"]):
            assert gradients["units"] == 3
            assert gradients["median_norm"] > 1e-3
            assert 0 < gradients["clip_factor"] < 1
    if name == "diffusion":
        assert len(robustness) == 2
        assert metrics["adversarial_rmse"] > metrics["clean_rmse"]
    else:
        assert robustness is None
