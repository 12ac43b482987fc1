"""Small float64 models of every kind that clipping libraries are known to get wrong."""

import torch
import torch.nn.functional as F
from torch import nn

ROWS, TOKENS, WIDTH, VOCABULARY = 6, 5, 8, 23


class Net(nn.Module):
    """A model written in one expression: `forward(self, x)`, and the parts that it uses."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def bare(*shape):
    return nn.Parameter(torch.randn(shape))


def linear(inputs=WIDTH, outputs=WIDTH, **options):
    return nn.Linear(inputs, outputs, **options)


def squares(model, batch):
    return (model(batch["x"]) - 0.3).square().flatten(1).mean(1)


def floats(*shape):
    return {"x": torch.randn(ROWS, *shape, dtype=torch.float64)}


def sequences():
    return floats(TOKENS, WIDTH)


def ids():
    return {"x": torch.randint(VOCABULARY, (ROWS, TOKENS))}


def text(padded=False):
    tokens = torch.randint(VOCABULARY, (ROWS, TOKENS))
    if not padded:
        return {"input_ids": tokens, "labels": tokens.clone()}
    mask = torch.arange(TOKENS) < torch.tensor([5, 3, 4, 5, 2, 5])[:, None]
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def next_token(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch.get("attention_mask")).logits
    labels = batch["labels"][:, 1:]
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels, reduction="none")
    return losses.sum(1) / (labels != -100).sum(1)


def gpt2(dropout=0.0, **settings):
    from transformers import GPT2Config, GPT2LMHeadModel

    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(
        GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **dropouts, **settings)
    )


def lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(gpt2(), LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes))


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = BertConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    return BertForSequenceClassification(config).eval()


def bert_loss(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits, batch["labels"], reduction="none")


def opacus_attention():
    from opacus.layers import DPMultiheadAttention

    return Net(
        lambda m, x: m.a(*[x.transpose(0, 1)] * 3)[0].transpose(0, 1),
        a=DPMultiheadAttention(WIDTH, 2),
    )


def tied():
    model = Net(lambda m, x: m.head(m.table(x).tanh()), table=nn.Embedding(VOCABULARY, WIDTH))
    model.head = linear(WIDTH, VOCABULARY, bias=False)
    model.head.weight = model.table.weight
    return model


def frozen():
    model = nn.Sequential(linear(), nn.LayerNorm(WIDTH), linear(), nn.Tanh(), linear())
    for parameter in (*model[0].parameters(), model[1].bias, model[2].weight):
        parameter.requires_grad_(False)
    return model


def cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1),
        nn.GroupNorm(2, 4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 32, (2, 3), dilation=(2, 1)),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        linear(32 * 4, 3),
    )


def classes():
    return floats(2, 8, 8) | {"y": torch.randint(3, (ROWS,))}


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def time_major(m, x):
    return m.a(x.transpose(0, 1).flatten(0, 1)).unflatten(0, (TOKENS, -1)).transpose(0, 1)


def stepwise(m, x):
    state, outputs = None, []
    for step in x.unbind(1):
        state = m.a(step, state)
        outputs.append(torch.cat(state, 1) if isinstance(state, tuple) else state)
    return torch.stack(outputs, 1)


def last_states(rnn, batch):
    rows = nn.utils.rnn.pack_padded_sequence(batch["x"], batch["length"].cpu(), True, False)
    return (rnn(rows)[1] - 0.3).square().sum((0, 2))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return 2 * F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return None, 2 * grad.flatten(0, 1).T @ ctx.saved_tensors[0].flatten(0, 1)


def case(path, model, batch=sequences, loss=squares):
    return path, model, batch, loss


# name: (the path that it must take, model, batch, loss)
CASES = {
    "tied embeddings": case("fast", tied, ids),
    "GPT-2 with default position ids": case("fast", gpt2, text, next_token),
    "GPT-2 with padding": case("fast", gpt2, lambda: text(padded=True), next_token),
    "GPT-2 with eager attention": case(
        "fast", lambda: gpt2(attn_implementation="eager"), lambda: text(padded=True), next_token
    ),
    "LoRA": case("fast", lora, lambda: text(padded=True), next_token),
    "BERT": case(
        "fast", bert, lambda: text(padded=True) | {"labels": torch.arange(ROWS) % 2}, bert_loss
    ),
    "positions as long as the batch": case(
        "fast",
        lambda: Net(
            lambda m, x: m.a(x + m.p(torch.arange(ROWS))), a=linear(), p=nn.Embedding(9, WIDTH)
        ),
        lambda: floats(ROWS, WIDTH),
    ),
    "padding index": case("fast", lambda: nn.Embedding(VOCABULARY, WIDTH, padding_idx=-22), ids),
    "sparse embedding": case("fast", lambda: nn.Embedding(VOCABULARY, WIDTH, sparse=True), ids),
    "embedding scaled by frequency": case(
        "loop", lambda: nn.Embedding(VOCABULARY, WIDTH, scale_grad_by_freq=True), ids
    ),
    "MultiheadAttention": case(
        "fast",
        lambda: Net(
            lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        ),
    ),
    "Opacus's attention": case("fast", opacus_attention),
    "LSTM": case(
        "fast", lambda: Net(lambda m, x: m.a(x)[0], a=nn.LSTM(WIDTH, 4, batch_first=True))
    ),
    "RNNCell": case("fast", lambda: Net(stepwise, a=nn.RNNCell(WIDTH, 4))),
    "packed RNN": case(
        "fast",
        lambda: nn.RNN(WIDTH, 4, 2, bidirectional=True),
        lambda: sequences() | {"length": torch.tensor([2, 5, 1, 4, 5, 3])},
        last_states,
    ),
    "einsum": case(
        "fast", lambda: Net(lambda m, x: torch.einsum("btn,tn->bt", x, m.p), p=bare(TOKENS, WIDTH))
    ),
    "Bilinear": case("fast", lambda: Net(lambda m, x: m.a(x, x), a=nn.Bilinear(WIDTH, WIDTH, 4))),
    "scaled in place": case(
        "loop", lambda: Net(lambda m, x: m.a(x).mul_(m.s), a=linear(), s=bare(WIDTH))
    ),
    "bare parameter on a root with two inputs": case(
        "fast",
        lambda: Net(lambda m, x, c: m.a(x + m.p[:, :TOKENS]) * c, a=linear(), p=bare(1, 9, WIDTH)),
        lambda: sequences() | {"c": torch.randn(ROWS, 1, 1, dtype=torch.float64)},
        lambda model, batch: model(batch["x"], batch["c"]).square().mean((1, 2)),
    ),
    "bare parameter in a leaf": case(
        "fast",
        lambda: nn.Sequential(
            linear(), Net(lambda m, x: m.s * x + m.t.exp(), s=bare(WIDTH), t=bare())
        ),
    ),
    "class token": case(
        "fast",
        lambda: Net(
            lambda m, x: m.a(torch.cat([m.c.expand(len(x), -1, -1), x], 1)),
            a=linear(),
            c=bare(1, 1, WIDTH),
        ),
    ),
    "layer called twice": case("fast", lambda: Net(lambda m, x: m.a(m.a(x).tanh()), a=linear())),
    "weight reused through F.linear": case(
        "fast", lambda: Net(lambda m, x: F.linear(m.a(x).tanh(), m.a.weight), a=linear())
    ),
    "weight reused transposed": case(
        "fast",
        lambda: Net(lambda m, x: F.linear(m.a(x) @ m.a.weight, m.a.weight.T.tanh()), a=linear()),
    ),
    "weight in a custom function": case(
        "loop", lambda: Net(lambda m, x: m.a(x) + Doubled.apply(x, m.a.weight), a=linear())
    ),
    "weight decay in the loss": case(
        "fast",
        linear,
        loss=lambda model, batch: squares(model, batch) + model.weight.square().sum(),
    ),
    "weight norm": case("fast", lambda: nn.utils.parametrizations.weight_norm(linear())),
    "rows flattened into the batch": case(
        "fast", lambda: Net(lambda m, x: m.a(x.flatten(0, 1)).view_as(x), a=linear())
    ),
    "rows flattened time first": case("loop", lambda: Net(time_major, a=linear())),
    "loss shaped [B, 1]": case(
        "fast", lambda: linear(WIDTH, 1), lambda: floats(WIDTH), lambda m, b: m(b["x"]).square()
    ),
    "loss shaped [B, T]": case("fast", linear, loss=lambda m, b: m(b["x"]).square().sum(2)),
    "squeezed loss": case(
        "fast",
        lambda: linear(WIDTH, 1),
        lambda: floats(WIDTH),
        lambda m, b: m(b["x"]).squeeze() ** 2,
    ),
    "first layer runs last": case(
        "fast",
        lambda: Net(lambda m, x: m.a(m.b(x).tanh()), a=linear(), b=linear(), unused=linear()),
    ),
    "frozen parameters": case("fast", frozen),
    "norms": case(
        "fast", lambda: nn.Sequential(linear(), nn.RMSNorm(WIDTH), nn.LayerNorm([TOKENS, WIDTH]))
    ),
    "RMSNorm with an offset weight": case(
        "fast", lambda: Net(lambda m, x: x * (1.0 + m.w.to(x.dtype)), w=bare(WIDTH))
    ),
    "wide kernels on small images": case(
        "fast",
        lambda: nn.Sequential(nn.Conv3d(4, 32, 2, padding=(1, 0, 0)), nn.Conv3d(32, 32, (3, 1, 1))),
        lambda: floats(4, 2, 2, 3),
    ),
    "CNN": case("fast", cnn, classes, cross_entropy),
    "Conv1d": case(
        "fast",
        lambda: nn.Sequential(
            nn.Conv1d(TOKENS, 6, 3, padding=2, padding_mode="circular"),
            nn.Conv1d(6, 4, 4, padding="same", groups=2, dilation=2),
        ),
    ),
    "BatchNorm with fixed statistics": case(
        "fast", lambda: nn.Sequential(linear(), nn.BatchNorm1d(TOKENS)).eval()
    ),
    "checkpointing": case(
        "fast",
        lambda: Net(
            lambda m, x: torch.utils.checkpoint.checkpoint(m.a, x, use_reentrant=False),
            a=nn.Sequential(linear(), nn.Tanh(), linear()),
        ),
    ),
}


def build(name):
    path, *parts = CASES[name]
    return path, *built(*parts)


def built(model, batch, loss):
    torch.manual_seed(0)
    model = model().double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model, batch(), loss
