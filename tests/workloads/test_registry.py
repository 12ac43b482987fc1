import subprocess
import sys
from dataclasses import replace

import pytest

from dplib.params.experiments import Experiment
from dplib.registry import all_workloads
from dplib.workloads.base import Workload


@pytest.mark.parametrize("spec", all_workloads(), ids=lambda spec: spec.name)
def test_every_part_that_a_workload_names_exists(spec):
    for each in (spec, replace(spec, kinds=spec.own_models)):
        for kind in each.kinds:
            assert issubclass(each.experiment_class(kind), Experiment)
            assert issubclass(each.workload_class(kind), Workload)
    assert spec.load_report().METRICS is spec.load_metrics()
    assert all(map(callable, spec.load_commands()))


def test_a_report_loads_matplotlib_only_to_draw():
    code = "import sys, dplib.registry as r; [s.load_report() for s in r.all_workloads()]"
    code += "; print(*sys.modules)"
    assert "matplotlib" not in subprocess.check_output([sys.executable, "-c", code], text=True)
