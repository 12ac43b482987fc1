"""`per_sample_loss` against the model's own loss for one row at a time."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import dplib
from dplib.privacy.clipping import Clipper, stand_in_like
from dplib.privacy.clipping.batches import count_rows
from tests.training.tiny_transformers import labelled, tiny, with_lora, with_prompt

THREE = {"num_labels": 3}
HEADS = {
    "one label": (lambda: tiny("bert", "SequenceClassification", **THREE), "class"),
    "several labels": (lambda: tiny("bert", "SequenceClassification", **THREE), "classes"),
    "a number": (lambda: tiny("bert", "SequenceClassification", num_labels=1), "number"),
    "numbers": (
        lambda: tiny("llama", "SequenceClassification", problem_type="regression", **THREE),
        "numbers",
    ),
    "tags": (lambda: tiny("bert", "TokenClassification", **THREE), "tags"),
    "spans": (lambda: tiny("bert", "QuestionAnswering"), "span"),
    "causal": (lambda: tiny("gpt2", "CausalLM"), "tokens"),
    "masked": (lambda: tiny("bert", "MaskedLM"), "masked"),
    "seq2seq": (lambda: tiny("t5", "Seq2SeqLM", attn_implementation="eager"), "tokens"),
    "lora classifier": (
        lambda: with_lora(tiny("bert", "SequenceClassification", **THREE), "SEQ_CLS"),
        "class",
    ),
    "lora causal": (lambda: with_lora(tiny("llama", "CausalLM"), "CAUSAL_LM"), "tokens"),
}


def one_by_one(model, batch):
    rows = ({key: x[[row]] for key, x in batch.items()} for row in range(count_rows(batch)))
    outputs = (model(**row) for row in rows)
    return torch.stack([getattr(output, "loss", output) for output in outputs])


def clipped_by_hand(model, batch):
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    total = {name: torch.zeros_like(p) for name, p in weights.items()}
    for loss in one_by_one(model, batch):
        parts = torch.autograd.grad(
            loss, [*weights.values()], retain_graph=True, materialize_grads=True
        )
        norm = torch.cat([part.flatten() for part in parts]).norm()
        for name, part in zip(weights, parts, strict=True):
            total[name] += part / norm.clamp(min=1)
    return total


@pytest.mark.parametrize("name", HEADS)
def test_each_head_gives_the_loss_and_gradient_of_each_row_alone_on_the_fast_path(name):
    build, kind = HEADS[name]
    model, batch = build(), labelled(kind)
    assert_close(dplib.per_sample_loss(model, batch), one_by_one(model, batch))
    clipper = Clipper(model, dplib.per_sample_loss, stand_in_like(batch), clip_norm=1.0)
    assert (clipper.path, clipper.reason) == ("fast", None)
    assert_close(clipper(batch).gradients, clipped_by_hand(model, batch), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["one label", "tags", "causal", "masked", "seq2seq"])
def test_more_padding_changes_no_loss(name):
    build, kind = HEADS[name]
    model, batch = build(), labelled(kind)
    wider = {
        key: functional.pad(x, (0, 4), value=-100 * (key == "labels")) if x.dim() == 2 else x
        for key, x in batch.items()
    }
    assert_close(dplib.per_sample_loss(model, wider), dplib.per_sample_loss(model, batch))


def test_a_row_without_labels_counts_as_zero_in_a_batch_and_alone():
    model, batch = tiny("bert", "MaskedLM"), labelled("masked")
    batch["labels"][1] = -100
    assert_close(dplib.per_sample_loss(model, batch), one_by_one(model, batch).nan_to_num(0))
    assert dplib.per_sample_loss(model, {key: x[1:2] for key, x in batch.items()}).tolist() == [0]


def test_labels_that_a_learnt_prompt_lengthens_take_one_pass():
    model, batch, calls = with_prompt(tiny("gpt2", "CausalLM")), labelled("tokens"), []
    expected = one_by_one(model, batch)
    model.register_forward_hook(lambda *_: calls.append(1))
    assert_close(dplib.per_sample_loss(model, batch), expected)
    assert calls == [1]


def test_a_routers_loss_over_the_batch_is_taken_for_each_row_alone():
    model = tiny("mixtral", "CausalLM", output_router_logits=True, router_aux_loss_coef=1.0)
    batch = labelled("tokens")
    assert_close(dplib.per_sample_loss(model, batch), one_by_one(model, batch))
    gradients = dplib.clipped_sum(model, dplib.per_sample_loss, batch)
    assert_close(gradients, clipped_by_hand(model, batch), atol=2e-5, rtol=1e-4)


class Own(nn.Linear):
    def __init__(self, loss):
        torch.manual_seed(0)
        super().__init__(3, 3)
        self.loss, self.calls = loss, []

    def forward(self, x, y):
        self.calls.append(len(x))
        return self.loss(super().forward(x), y)


def entropy(scores, y, **options):
    return functional.cross_entropy(scores.reshape(-1, 3), y.reshape(-1), **options)


def own_batch():
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(3, (4, 4), generator=generator)  # square, so that a transpose fits too
    return {"x": torch.randn(4, 4, 3, generator=generator), "y": y}


WEIGHTS = torch.tensor([1.0, 2.0, 5.0])
IN_ONE_PASS = {
    "weighted and smoothed": lambda s, y: entropy(s, y, weight=WEIGHTS, label_smoothing=0.1),
    "another ignored label": lambda s, y: entropy(s, y, ignore_index=2),
    "classes second": lambda s, y: functional.nll_loss(s.transpose(1, 2), y),
    "two losses": lambda s, y: 1 + 0.5 * entropy(s, y) + functional.l1_loss(s[..., 0], y.float()),
}
ROW_BY_ROW = {
    "time first": lambda s, y: entropy(s.transpose(0, 1), y.T),
    "picked by a mask": lambda s, y: entropy(s[y >= 0][2:], y[y >= 0][2:]),
    "a penalty": lambda s, y: entropy(s, y) + s.mean().square(),
    "a root": lambda s, y: functional.mse_loss(s[..., 0], y.float()).sqrt(),
    "stacked": lambda s, y: torch.stack([entropy(s, y), entropy(-s, y)]).mean(),
    "a sum over the size": lambda s, y: entropy(s, y, reduction="sum") / len(y),
    "by hand": lambda s, y: (s[..., 0] - y).square().mean(),
}


@pytest.mark.parametrize("name", IN_ONE_PASS | ROW_BY_ROW)
def test_a_loss_of_your_own_is_exact(name):
    model, batch = Own((IN_ONE_PASS | ROW_BY_ROW)[name]), own_batch()
    losses = dplib.per_sample_loss(model, batch)
    assert (model.calls == [4]) == (name in IN_ONE_PASS)
    assert_close(losses, one_by_one(model, batch))


def test_class_weights_that_would_cancel_are_refused():
    model = Own(lambda s, y: entropy(s[:, 0], y[:, 0], weight=WEIGHTS))
    with pytest.raises(dplib.InputError, match=r'cancel.*reduction="none"'):
        dplib.per_sample_loss(model, own_batch())


@pytest.mark.parametrize("return_dict", [True, False])
def test_a_batch_without_labels_is_refused(return_dict):
    model = tiny("bert", "SequenceClassification", num_labels=1, return_dict=return_dict)
    batch = labelled("number")
    assert dplib.per_sample_loss(model, batch).shape == (5,)
    batch["label"] = batch.pop("labels")
    with pytest.raises(dplib.InputError, match=r"no loss.*`labels`"):
        dplib.clipped_sum(model, dplib.per_sample_loss, batch)


def test_the_refusal_of_a_mean_loss_names_the_helper():
    model = tiny("bert", "SequenceClassification", **THREE)
    with pytest.raises(dplib.InputError, match=r"dplib\.per_sample_loss"):
        dplib.clipped_sum(model, lambda model, batch: model(**batch).loss, labelled("class"))
