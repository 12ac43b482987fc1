"""Cutting the padding changes the time that a sum takes, and not the sum."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dplib
from dplib.privacy.clipping import Clipper, stand_in_like
from dplib.privacy.clipping.batches import pack
from tests.privacy.clipping.models import VOCABULARY, Net, gpt2, next_token, tied
from tests.privacy.clipping.reference import distance, reference_sum, relative_error, unit_gradients

LENGTHS = torch.tensor([9, 3, 12, 3, 7, 4, 3, 12, 5, 3])
PADDING = torch.arange(14) >= LENGTHS[:, None]
TEXT = dict.fromkeys(["input_ids", "attention_mask", "labels"], "length")


def text():
    tokens = torch.randint(VOCABULARY, PADDING.shape)
    return {
        "input_ids": tokens.masked_fill(PADDING, 0),
        "attention_mask": (~PADDING).long(),
        "labels": tokens.masked_fill(PADDING, -100),
        "length": LENGTHS,
    }


def text_example_batch():
    return {key: values[[0, 1, 2]] for key, values in text().items()}


def masked(model, batch):
    kept = torch.arange(batch["x"].shape[1]) < batch["length"][:, None]
    return (model(batch["x"]).square().mean(2) * kept).sum(1) / batch["length"].clamp(min=1)


def in_place():
    return Net(lambda m, x: m.e(x).mul_(m.e.weight[0]), e=nn.Embedding(VOCABULARY, 4))


@pytest.mark.parametrize("units", [None, torch.tensor([4, 1, 4, 0, 4, 2, 3, 4, 0, 7])])
@pytest.mark.parametrize("microbatch_size", [None, 1, 2, 3])
def test_a_language_model_gets_the_uncut_sum_and_stays_fast(units, microbatch_size, caplog):
    model, batch = gpt2().double(), text()
    clipper = Clipper(model, next_token, text_example_batch(), clip_norm=0.1, ragged=TEXT)
    result = clipper(batch, units, microbatch_size)
    expected = reference_sum(model, next_token, batch, 0.1, units)
    assert relative_error(result.gradients, expected) < 1e-9
    by_unit = unit_gradients(model, next_token, batch, units)
    norms = torch.stack([torch.stack([g.norm() for g in unit.values()]) for unit in by_unit])
    torch.testing.assert_close(result.norms, norms, rtol=1e-6, atol=1e-9)
    assert not [record for record in caplog.records if record.name.startswith("dplib")]


@pytest.mark.parametrize(
    ("build", "widths"), [(tied, [2, 5, 9]), (in_place, [2, 2, 4, 5, 8, 9])], ids=["fast", "loop"]
)
def test_both_paths_see_no_more_than_the_longest_row_and_no_less_than_two(build, widths):
    seen = []

    def watched(model, batch):
        seen.append(batch["x"].shape[1])
        return masked(model, batch)

    model, ragged = build().double(), {"x": "length"}
    batch = {"x": torch.randint(VOCABULARY, (6, 11)), "length": torch.tensor([9, 1, 4, 8, 0, 5])}
    clipper = Clipper(model, watched, stand_in_like(batch, ragged), clip_norm=0.1, ragged=ragged)
    seen.clear()
    gradients = clipper(batch, None, 2).gradients
    assert sorted(seen) == widths
    assert relative_error(gradients, reference_sum(model, masked, batch, 0.1)) < 1e-9
    assert not clipper({key: x[:0] for key, x in batch.items()}).losses.numel()


def test_two_lengths_are_padded_less_than_by_any_one_sort():
    lengths = torch.randint(10, 60, (1000, 2))

    def positions(groups):
        return sum(len(rows) * int(lengths[rows].amax(0).sum()) for rows in groups)

    groups = [microbatch.rows for microbatch in pack(None, 1000, 16, lengths)]
    assert sorted(torch.cat(groups).tolist()) == [*range(1000)]
    assert (len(groups), max(map(len, groups))) == (63, 16)
    sorts = [key.argsort().split(16) for key in (*lengths.T, lengths.sum(1))]
    assert positions(groups) < 1.1 * lengths.sum() < min(map(positions, sorts))


@pytest.mark.parametrize(
    ("loss", "ragged", "lengths", "message"),
    [
        (lambda m, b: m(b["x"]).square().mean((1, 2)), {"x": "length"}, [6, 3, 4], "its padding"),
        (lambda m, b: m(b["x"])[:, 5, 0], {"x": "length"}, [6, 3, 4], "cut to its lengths"),
        (masked, {"x": "length"}, [6, 6, 6], "No row of the stand-in is padded"),
        (masked, {"x": "size"}, [6, 3, 4], "names 'size'"),
        (masked, {"length": "length"}, [6, 3, 4], "no second dimension"),
        (masked, {"x": "length"}, [6.0, 3.0, 4.0], "one integer length"),
    ],
)
def test_what_would_let_one_row_change_another_is_refused(loss, ragged, lengths, message):
    example_batch = {"x": torch.randint(VOCABULARY, (3, 6)), "length": torch.tensor(lengths)}
    with pytest.raises(dplib.InputError, match=message):
        Clipper(tied(), loss, example_batch, clip_norm=1.0, ragged=ragged)


def test_fit_checks_the_loss_against_the_padding_of_the_data():
    def loss(model, batch):
        return F.cross_entropy(model(batch["x"]).mT, batch["y"], reduction="none").sum(1)

    def fit(y):
        data = {"x": text()["input_ids"], "y": y, "length": LENGTHS}
        settings = {"population": 10, "noise_multiplier": 1, "delta": 1e-5, "steps": 1}
        dplib.fit(tied(), loss, data, ragged={"x": "length", "y": "length"}, **settings)

    labels = text()["labels"]
    fit(labels)
    with pytest.raises(dplib.InputError, match="its padding"):
        fit(labels.clamp(min=0))
    labels[1, 5] = 2
    with pytest.raises(dplib.InputError, match="correct the lengths"):
        fit(labels)


def test_a_stand_in_too_narrow_to_be_cut_vouches_for_no_wider_rows():
    def unmasked(model, batch):
        return model(batch["x"]).square().mean((1, 2))

    narrow = {"x": torch.tensor([[1, 2], [3, 0], [2, 2]]), "length": torch.tensor([2, 1, 2])}
    clipper = Clipper(tied(), unmasked, narrow, clip_norm=1e-3, ragged={"x": "length"})
    batch = {"x": torch.arange(4).repeat(33, 3), "length": torch.tensor([2] * 32 + [12])}
    with_one, without = (
        clipper({key: x[:rows] for key, x in batch.items()}).gradients for rows in (33, 32)
    )
    assert distance(with_one, without) < 1.01e-3
    assert "three or more positions" in clipper.reason


def test_a_loss_that_reads_past_only_very_short_rows_is_refused():
    batch, ragged = {"x": torch.zeros(1, 64).long(), "length": torch.tensor([64])}, {"x": "length"}

    def first_eight(model, batch):
        return model(batch["x"][:, :8]).square().mean((1, 2))

    with pytest.raises(dplib.InputError, match="its padding"):
        Clipper(tied(), first_eight, stand_in_like(batch, ragged), clip_norm=1.0, ragged=ragged)


@pytest.mark.parametrize(
    "width_of", [lambda x, n: len(torch.arange(n)), lambda x, n: x.narrow(1, 0, n).shape[1]]
)
def test_a_loss_that_trims_to_the_longest_row_by_itself_keeps_the_bound(width_of):
    def trimmed(model, batch):
        width = width_of(batch["x"], batch["length"].max().clamp(min=1))
        return model(batch["x"][:, :width]).square().mean((1, 2))

    model, lengths = tied(), torch.tensor([2] * 32 + [12])
    batch = {"x": torch.randint(VOCABULARY, (1, 12)).repeat(33, 1), "length": lengths}
    others = {key: values[:-1] for key, values in batch.items()}
    with_one, without = (dplib.clipped_sum(model, trimmed, each, 1e-3) for each in (batch, others))
    assert sum((with_one[name] - without[name]).square().sum() for name in without) ** 0.5 < 1.01e-3
