"""What a single series refuses, because a span of time is its unit."""

import pytest

from dplib.data.kinds import parse_dataset
from dplib.errors import InputError
from tests.pipeline.test_one_series import CASE, SERIES, charges, params_of
from tests.support import stages
from tests.support.readers import read_own_series


# The period has 18 days. Each delta that passes is too large for a shorter span.
@pytest.mark.parametrize(
    ("data", "spans", "too_large", "sound"),
    [
        ({}, 18, 0.056, 0.055),
        ({"span": "36h"}, 12, 0.084, 0.083),
        ({"population": 2}, 18, 0.056, 0.055),
    ],
    ids=["days", "longer", "population"],
)
def test_delta_is_below_one_over_the_number_of_spans(tmp_path, data, spans, too_large, sound):
    def settings(delta):
        budget = {"budget": {"epsilon": 100, "delta": 0.09}}
        privacy = {"epsilon": 3, "delta": delta}
        return params_of(data | budget, privacy=privacy, training={"steps": 1})

    stages.lay_out(tmp_path, CASE, settings(too_large))
    with pytest.raises(InputError, match=f"among {spans} units.*`privacy.delta`"):
        stages.run(tmp_path, "train")
    assert not charges(tmp_path)
    stages.run(stages.prepare(tmp_path, settings(sound)), "train")
    assert len(charges(tmp_path)) == 1


@pytest.fixture
def read(tmp_path):
    """The readings of a file that has one on each day."""

    def read(cells, **keys):
        path = tmp_path / "meter.csv"
        rows = [f"a;2024-01-{day:02} 00:00;{cell}" for day, cell in enumerate(cells, 1)]
        path.write_text("\n".join(["meter;time;kw", *rows]))
        given = SERIES | {"path": str(path), "frequency": "1d", "interval": "1d"} | keys
        return read_own_series(parse_dataset(given, "the test"))[0]["value_0"].to_list()

    return read


@pytest.mark.parametrize(
    ("evidence", "decimal", "meant"), [("2,5", "comma", 1.234), ("2.5", "point", 1234)]
)
def test_no_day_settles_the_comma_of_another(read, evidence, decimal, meant):
    cells = [evidence, "1,234"]
    with pytest.raises(InputError, match=r"line 3.*single series.*`decimal: comma`"):
        read(cells)
    assert read(cells, decimal=decimal) == [2.5, meant]
    assert read(cells, unit="meter", population=1000, split={}) == [2.5, meant]


def test_commas_that_read_one_way_need_no_declaration(read):
    assert read(["2,5", "0,125", "1,25"]) == [2.5, 0.125, 1.25]
