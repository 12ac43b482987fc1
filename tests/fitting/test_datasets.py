import logging
import random
import tracemalloc
import warnings
from copy import deepcopy
from typing import NamedTuple

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import dplib
from dplib.fitting.data import read_data
from dplib.privacy.stream import SecretStream, UnitDraws
from tests.fitting.ways import WIDTH, by_fit, masked, network, pad_to_longest, sequences, unmasked

X = torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(0))
Y = X[:, :1] * 2
PRIVATE = {"population": 24, "epsilon": 3, "delta": 1e-5, "steps": 2, "batch_size": 8}
WHOLE = {"private": False, "steps": 1, "batch_size": 1000}  # one exact step on all the data


class Pair(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


def of_pair(model, batch):
    x, y, *_ = batch
    return (model(x) - y).square()


def of_dict(model, batch):
    return (model(batch["x"]) - batch["y"]).square()


def stack(items):
    return [*map(torch.stack, zip(*items, strict=True))]


def assert_takes_the_plain_step(model, loss_fn, data, plain_loss, **options):
    plain = deepcopy(model)
    plain_loss(plain).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    by_fit(model, loss_fn, data, **WHOLE | options)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


FORMS = {
    "tuples": (TensorDataset(X, Y), of_pair),
    "loader": (DataLoader(TensorDataset(X, Y), shuffle=True), of_pair),
    "named": ([*map(Pair, X, Y)], lambda model, batch: (model(batch.x) - batch.y).square()),
    "file names": ([(x, y, "a.png") for x, y in zip(X, Y, strict=True)], of_pair),
    "numpy": ([{"x": x, "y": y} for x, y in zip(X.numpy(), Y.numpy(), strict=True)], of_dict),
    "nested": (
        [{"in": (x, y)} for x, y in zip(X, Y, strict=True)],
        lambda m, b: of_pair(m, b["in"]),
    ),
    "hugging face": (
        datasets.Dataset.from_dict({"x": X.tolist(), "y": Y.tolist(), "note": ["a", None] * 12}),
        of_dict,
    ),
}


@pytest.mark.parametrize(("data", "loss_fn"), FORMS.values(), ids=FORMS)
def test_every_form_of_data_set_gives_the_gradient_of_plain_pytorch(data, loss_fn):
    assert_takes_the_plain_step(network(), loss_fn, data, lambda m: (m(X) - Y).square().mean())


@pytest.mark.parametrize("loss_fn", [masked, unmasked])
def test_each_row_has_the_loss_that_it_has_alone_whether_or_not_padding_is_read(loss_fn):
    items = sequences(24)

    def alone(model):
        return torch.cat([loss_fn(model, pad_to_longest([each])) for each in items]).mean()

    assert_takes_the_plain_step(network(), loss_fn, items, alone, collate_fn=pad_to_longest)


def shapes_of_a_step(model, loss_fn, items, collate_fn, ragged=None):
    options = {"units": None, "stand_in": None, "ragged": ragged}
    records = read_data(model, loss_fn, items, collate_fn=collate_fn, **options).records
    ids = records.unit_ids
    batches, _ = records.rows(np.arange(len(ids)), UnitDraws(SecretStream(), ids))
    return sorted(max(x.shape[1] for x in each.values() if x.dim() > 1) for each in batches)


def test_rows_share_a_few_lengths_only_where_the_loss_ignores_padding():
    items = sequences(60, longest=31)
    assert shapes_of_a_step(network(), masked, items, pad_to_longest) == [8, 16, 24, 32]
    assert shapes_of_a_step(network(), unmasked, items, pad_to_longest) == sorted(
        {*map(len, items)}
    )


class GrowingTable(nn.Linear):
    """It lengthens a table of positions for a longer input, as some transformers do."""

    def __init__(self, kind):
        super().__init__(WIDTH, 1)
        self.kind = kind
        self.grow(16)

    def grow(self, length):
        table = torch.arange(float(length))[:, None]
        if self.kind == "buffer":
            self.register_buffer("table", table)
        else:
            self.table = nn.Parameter(table, requires_grad=False)

    def forward(self, x):
        if x.shape[1] > len(self.table):
            self.grow(x.shape[1])
        return super().forward(x) + self.table[: x.shape[1]]


@pytest.mark.parametrize("kind", ["buffer", "parameter"])
def test_trying_a_padded_length_leaves_no_trace_of_it_in_a_release(kind):
    items = [*sequences(23, longest=8), torch.ones(90, WIDTH)]
    settings = PRIVATE | {"batch_size": 24, "collate_fn": pad_to_longest}
    with pytest.raises(dplib.InputError, match=f"changes {kind} '?table"):
        by_fit(GrowingTable(kind), masked, items, **settings)


def test_a_lazy_layer_takes_no_shape_from_the_rows_that_try_the_padding():
    model = nn.LazyLinear(1)
    with pytest.raises(dplib.InputError, match="has no shape yet"):
        dplib.fit(model, of_pair, [*zip(X, Y, strict=True)], collate_fn=stack, **PRIVATE)
    assert model.has_uninitialized_params()


def test_ragged_names_the_padded_tensors_among_others():
    def collate_fn(items):
        return *pad_to_longest(items), torch.stack([each[0] for each in items])

    def loss_fn(model, batch):
        return masked(model, batch[:2]) + model(batch[2])[:, 0]

    items = sequences(30, longest=17)
    assert shapes_of_a_step(network(), loss_fn, items, collate_fn, {0: 1}) == [8, 16]


def test_a_tokenizers_rows_are_padded_as_far_as_the_model_reaches_and_grouped_by_a_column():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        num_hidden_layers=1, max_position_embeddings=19, **sizes | quiet
    )
    model = transformers.BertForSequenceClassification(config)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    collate_fn = transformers.DataCollatorWithPadding(tokenizer)
    texts = [" ".join(["a", "b"][i % 2] * count) for i, count in enumerate([1, 3, 5, 9, 12, 16])]
    data = datasets.Dataset.from_dict({**tokenizer(texts), "label": [0, 1] * 3})
    assert shapes_of_a_step(model, dplib.per_sample_loss, data, collate_fn) == [8, 16, 18]

    def by_author(model):
        return sum(model(**collate_fn([data[i] for i in own])).loss for own in authors) / 3

    authors, named = [[0, 3, 5], [1], [2, 4]], data.add_column("author", [*"abcaca"])
    options = {"collate_fn": collate_fn, "units": "author"}
    assert_takes_the_plain_step(model, dplib.per_sample_loss, named, by_author, **options)


class Counted(Dataset):
    def __init__(self, length, broken=()):
        self.length, self.broken, self.read = length, broken, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        if index in self.broken:
            raise OSError("the patient's name")
        return X[index % 24], Y[index % 24]


def test_only_the_first_items_and_the_sampled_ones_are_read():
    data, sampled = Counted(100_000), []
    loop = dplib.PrivateLoop(
        network(), of_pair, data, **PRIVATE | {"population": 10**5, "delta": 1e-7}
    )
    assert {*data.read} == {0, 1, 2, 3}
    data.read.clear()
    for batch in loop:
        sampled += batch.indices
        loop.backward(batch)
    assert data.read == sampled


def test_a_longer_data_set_takes_a_few_bytes_for_each_item():
    def peak(length):
        tracemalloc.start()
        by_fit(network(), of_pair, Counted(length), private=False, steps=1, batch_size=8)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    assert peak(10**6) - peak(10**5) < 12 * 900_000


def test_an_item_that_cannot_be_read_counts_as_zero_and_is_not_quoted(caplog):
    def others(model):
        return (model(X[:23]) - Y[:23]).square().sum() / 24

    with caplog.at_level(logging.WARNING):
        assert_takes_the_plain_step(network(), of_pair, Counted(24, broken=[23]), others)
    assert "item 23 cannot be read (OSError)" in caplog.text
    assert "patient" not in caplog.text


def test_data_that_has_gone_stops_the_training():
    data = Counted(24)

    def lose():
        data.broken = range(24)

    with pytest.raises(dplib.InputError, match="no item of a batch can be read"):
        by_fit(network(), of_pair, data, after_step=lose, **WHOLE | {"steps": 2})


def test_the_callers_generators_are_left_as_they_were():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    model, before = network(), states()
    by_fit(model, masked, sequences(24), collate_fn=pad_to_longest, **PRIVATE)
    assert states() == before


SAMPLERS = {
    "subset": {"sampler": SubsetRandomSampler(range(5))},
    "list": {"sampler": [1, 2, 3]},
    "first few": {"sampler": SequentialSampler(range(5))},
    "weighted": {"sampler": WeightedRandomSampler([1.0] * 24, 24)},
    "batches": {"batch_sampler": BatchSampler(SubsetRandomSampler(range(5)), 2, False)},
}


@pytest.mark.parametrize("options", SAMPLERS.values(), ids=SAMPLERS)
def test_a_sampler_that_picks_or_weighs_rows_is_pointed_out(options):
    with pytest.warns(UserWarning, match="Subset"):
        by_fit(network(), of_pair, DataLoader(TensorDataset(X, Y), **options), **PRIVATE)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_sampler_of_all_rows_is_not(shuffle):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*sampler")
        by_fit(network(), of_pair, DataLoader(TensorDataset(X, Y), shuffle=shuffle), **PRIVATE)


def test_a_list_that_is_shuffled_between_steps_keeps_each_row_with_its_owner():
    items = [*zip(X, Y, strict=True)]
    loop = dplib.PrivateLoop(network(), of_pair, items, units=np.arange(24) // 3, **PRIVATE)
    random.Random(0).shuffle(items)
    for batch in loop:
        assert not batch.indices or torch.equal(batch.rows()[0], X[batch.indices])
        loop.backward(batch)


def test_a_data_set_that_is_shuffled_under_its_units_is_refused():
    data = Subset(TensorDataset(X, Y), [*range(24)])
    with pytest.raises(dplib.InputError, match="keep its order"):
        by_fit(network(), of_pair, data, None, data.indices.reverse, units=[0, 1] * 12, **PRIVATE)
    by_fit(network(), of_pair, data, None, data.indices.reverse, **PRIVATE)


@pytest.mark.parametrize("seed", range(10))
def test_a_generator_of_its_own_is_found_even_if_it_seldom_changes_an_item(seed):
    generator = np.random.default_rng(seed)

    def collate_fn(items):
        x, y = stack(items)
        return -x if generator.random() < 0.1 else x, y

    with pytest.raises(dplib.InputError, match="generator of its own"):
        by_fit(network(), of_pair, Counted(24), collate_fn=collate_fn, **PRIVATE)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(X)


class OwnGenerator(Counted):
    generator = torch.Generator()

    def __getitem__(self, index):
        return torch.randn(WIDTH, generator=self.generator), Y[index]


REFUSALS = {
    "stream": (Stream(), {}, "a stream"),
    "loader of a stream": (DataLoader(Stream()), {}, "a stream"),
    "loader of batches": (DataLoader([X], batch_size=None), {}, "one record in each item"),
    "frame": (pd.DataFrame(X.numpy()), {}, "DataFrame; pass a dict of tensors"),
    "pair": ((X, Y), {}, "tuple; pass a dict of tensors"),
    "tensor": (X, {}, "Tensor; pass a dict of tensors"),
    "path": ("data.csv", {}, "str; pass a dict of tensors"),
    "nothing": (None, {}, "NoneType; pass a dict of tensors"),
    "splits": (datasets.DatasetDict(train=FORMS["hugging face"][0]), {}, "pass one"),
    "empty": ([], {}, "is empty"),
    "texts": (["a", "b"], {}, "no tensors"),
    "broken": (Counted(24, broken=[1]), {}, "item 1 of the data set"),
    "own generator": (OwnGenerator(24), {}, "generator of its own"),
    "other keys": ([{"x": X[0]}, {"y": Y[0]}], {}, "differ in their keys"),
    "time first": (sequences(9), {"collate_fn": pad_sequence}, "batch_first=True"),
    "packed": (sequences(9), {"collate_fn": pack_sequence}, "pack_padded_sequence"),
    "no padding": ([{"x": x} for x in sequences(9)], {"units": [0] * 9}, "pads"),
    "few units": (Counted(24), {"units": [1, 2]}, "for each item"),
    "one number": (Counted(24), {"units": 3}, "for each item"),
    "missing unit": (Counted(2), {"units": ["ann", None]}, "none missing"),
    "missing text": (Counted(2), {"units": pd.Series(["ann", np.nan])}, "none missing"),
    "no column": (Counted(24), {"units": "author"}, "no such column"),
    "stand-in": (Counted(24), {"stand_in": {"x": X}}, "form of a batch"),
}


@pytest.mark.parametrize(("data", "options", "message"), REFUSALS.values(), ids=REFUSALS)
def test_other_data_is_refused_with_what_to_pass(data, options, message):
    with pytest.raises(dplib.InputError, match=message):
        by_fit(network(), of_pair, data, **PRIVATE | options)


def test_a_loss_module_is_refused_with_an_example():
    with pytest.raises(dplib.InputError, match="lambda model, batch"):
        by_fit(network(), nn.MSELoss(), Counted(24), **PRIVATE)


def test_clients_and_an_automatic_clip_norm_work_on_rows_of_several_shapes():
    model, options = network(), {"collate_fn": pad_to_longest, "units": np.arange(24) // 2}
    before = deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="too few|threshold|clip"):
        release = by_fit(
            model, unmasked, sequences(24), federated={"local_steps": 2}, **PRIVATE | options
        )
    assert release.statement.histogram_steps
    assert not torch.equal(before["0.weight"], model[0].weight)


class Centred(nn.Linear):
    """It sets its bias from the first rows that it sees."""

    def forward(self, x):
        self.bias.data.copy_(-x.mean())
        return super().forward(x)


def test_a_refusal_on_made_up_rows_erases_no_weight():
    model = Centred(WIDTH, 1)
    with pytest.raises(dplib.InputError, match="changes parameter bias"):
        by_fit(model, masked, sequences(24), collate_fn=pad_to_longest, **PRIVATE)
    assert model.bias.isfinite().all()


def test_a_leaky_layer_is_refused_before_padding_is_tried_on_it():
    model, items = nn.Embedding(9, WIDTH, max_norm=0.1), [torch.arange(4)] * 24
    before = model.weight.detach().clone()
    with pytest.raises(dplib.InputError, match="max_norm=None"):
        by_fit(model, masked, items, collate_fn=pad_to_longest, **PRIVATE)
    assert torch.equal(model.weight, before)


def test_tensors_that_are_shuffled_under_their_units_are_refused():
    rows = X.numpy().copy()
    data, shuffle = {"x": torch.from_numpy(rows)}, np.random.default_rng(0).shuffle
    call = (lambda model, batch: model(batch["x"]), data, None, lambda: shuffle(rows))
    with pytest.raises(dplib.InputError, match="keep its order"):
        by_fit(network(), *call, units=np.arange(24) // 3, **PRIVATE)
    by_fit(network(), *call, **PRIVATE)


def test_the_callers_precision_does_not_pass_for_a_shuffle():
    def collate_fn(items):
        x, y = stack(items)
        return (x @ torch.eye(WIDTH)).float(), y

    with torch.autocast("cpu"):
        release = by_fit(
            network(), of_pair, Counted(24), collate_fn=collate_fn, units=[0, 1] * 12, **PRIVATE
        )
    assert release.statement.unit == "unit"
