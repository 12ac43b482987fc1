"""`public_records`: a public side that is cut from public training data."""

import random
from collections import Counter

import pytest
from pydantic import ValidationError

from dplib.data.simulated.samples import simulate_notes
from dplib.errors import InputError
from tests.support.readers import splits_of

NOTES = [",".join(record) for record in simulate_notes(200, seed=0)]
DISTINCT = [f"a{number},fact {number},note,low" for number in range(300)]
PRIVATE = {"public": False, "population": 200, "budget": {"epsilon": 1, "delta": 1e-5}}


@pytest.fixture
def split(texts):
    def split(lines, **keys):
        dataset = texts("\n".join(["author,facts,note,urgency", *lines]), **keys)
        return splits_of(dataset)

    return split


@pytest.mark.parametrize(("unit", "together"), [("author", "unit"), (None, "input_0")])
def test_whole_authors_or_inputs_leave_the_training_side(split, unit, together):
    before, after = split(NOTES, unit=unit), split(NOTES, unit=unit, public_records=40)
    assert after["test"].equals(before["test"])
    assert sorted(after["train"].rows() + after["public"].rows()) == sorted(before["train"].rows())
    assert not set(after["train"][together]) & set(after["public"][together])
    assert 40 <= after["public"].height < 40 + max(Counter(after["public"][together]).values())


def test_the_cut_follows_the_seed_and_not_the_order_of_rows(split, texts):
    test = texts("facts,note\nx,y\n", "test.csv").path
    public = split(DISTINCT, public_records=50, test_path=test)["public"]
    assert public.height == 50
    shuffled = random.Random(0).sample(DISTINCT, len(DISTINCT))
    assert split(shuffled, public_records=50, test_path=test)["public"].equals(public)
    first, second = (
        set(split(DISTINCT, public_records=50, split={"seed": seed})["public"]["input_0"])
        for seed in (1, 2)
    )
    assert len(first & second) < 20  # chance gives 8


@pytest.mark.parametrize("wanted", [300, 10**6])
def test_a_cut_that_takes_everything_is_refused(split, wanted):
    with pytest.raises(InputError, match="`public_records` leaves no record"):
        split(DISTINCT, public_records=wanted)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [(PRIVATE, "not public.*`public_path`.*dp_clac"), ({"public_path": "other.csv"}, "not both")],
)
def test_only_public_data_without_a_public_file_is_cut(texts, keys, cause):
    assert texts("", public_records=5).has_public
    with pytest.raises(ValidationError, match=cause):
        texts("", public_records=5, **keys)
