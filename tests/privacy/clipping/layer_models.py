"""Small float64 models for the layers that need more than a rule for one plain function."""

import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.privacy.clipping import models
from tests.privacy.clipping.models import ROWS, TOKENS, WIDTH, Net, bare, floats, linear, squares

WIDE = 32  # at which a few positions get ghost norms
TABLE = 99
recomputed = partial(checkpoint, use_reentrant=False)


def case(model, batch=models.sequences, loss=squares):
    return model, batch, loss


def padded(width=WIDTH):
    """Sequences, and a mask that is true at their padding."""
    padding = torch.arange(TOKENS) >= torch.tensor([5, 3, 4, 5, 2, 5])[:, None]
    return floats(TOKENS, width) | {"padding": padding}


def masked_squares(model, batch):
    errors = (model(batch["x"], batch["padding"]) - 0.3).square().mean(2)
    return errors.masked_fill(batch["padding"], 0).sum(1) / (~batch["padding"]).sum(1)


def future():
    return torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)


def attention(forward, width=WIDTH, parts=dict, **options):
    def model():
        layer = nn.MultiheadAttention(width, 2, **{"batch_first": True} | options)
        return Net(forward, a=layer, **parts())

    return case(model, partial(padded, width), masked_squares)


def with_its_weights(m, x, padding):
    output, shares = m.a(x, x, x, padding, attn_mask=future(), average_attn_weights=False)
    return output * shares.square().sum((1, 3))[:, :, None]


def time_first(m, x, padding):
    x = x.transpose(0, 1)
    output = m.a(x, x, x, padding, need_weights=False)[0]
    return output.view(-1, WIDTH).view(x.shape).transpose(0, 1)  # which needs torch's strides


def across(m, x, padding):
    memory = x[:, :3].tanh()
    return m.a(x, memory, memory, padding[:, :3], need_weights=False)[0]


def masked_by_row(m, x, padding):
    mask = (x[:, :, :TOKENS] * x[:, :1, :TOKENS]).repeat_interleave(2, 0)
    return m.a(x, x, x, attn_mask=mask, need_weights=False)[0]


def encoder(batch_first=True, width=WIDTH, **options):
    layer = nn.TransformerEncoderLayer(width, 2, 16, 0.0, batch_first=batch_first, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first and not options)


def time_first_encoder():
    def forward(m, x, padding):
        x = m.slope(m.table(padding.T.long()) + x.transpose(0, 1) * m.scale + m.places)
        return m.a(x, src_key_padding_mask=padding).transpose(0, 1)

    parts = {"places": bare(TOKENS, 1, WIDTH), "scale": bare(WIDTH), "slope": nn.PReLU()}
    return Net(forward, a=encoder(False, norm_first=True), table=nn.Embedding(2, WIDTH), **parts)


def transformer(batch_first):
    def forward(m, x, padding):
        turn = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
        masks = dict.fromkeys(["src_key_padding_mask", "memory_key_padding_mask"], padding)
        return turn(m.a(turn(x), turn(x.tanh()), tgt_mask=future(), **masks))

    body = encoder(batch_first, WIDE)
    return Net(
        forward, a=nn.Transformer(WIDE, 2, 1, 1, 16, 0.0, "gelu", body, batch_first=batch_first)
    )


def t5(dropout=0.0):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = T5Config(vocab_size=models.VOCABULARY, dropout_rate=dropout, **sizes)
    return T5ForConditionalGeneration(config)


def t5_loss(model, batch):
    ids = batch["input_ids"]
    output = model(ids, batch["attention_mask"], decoder_input_ids=ids[:, :3], use_cache=False)
    return F.cross_entropy(output.logits.mT, ids[:, 1:4], reduction="none")


def swin():
    from transformers import SwinConfig, SwinForImageClassification

    sizes = {"image_size": 8, "patch_size": 2, "num_channels": 2, "window_size": 2, "embed_dim": 8}
    config = SwinConfig(depths=[2], num_heads=[2], num_labels=3, drop_path_rate=0.0, **sizes)
    return SwinForImageClassification(config)


def swin_loss(model, batch):
    return F.cross_entropy(model(batch["x"]).logits, batch["y"], reduction="none")


def checkpointing(model):
    model.activation_checkpointing_enable()
    return model.train()


def checkpointing_by_its_older_name(model):
    with warnings.catch_warnings(action="ignore"):
        model.gradient_checkpointing_enable()
    return model.train()


def text():
    return models.text(padded=True)


def words(*shape):
    ids = torch.randint(1, TABLE, (ROWS, *shape))
    ids[..., 1], ids[..., -1], ids[4] = ids[..., 0], 0, 0  # a repeat, padding, and an empty bag
    return {"x": ids}


def bag(forward=lambda m, x: m.a(x), shape=(TOKENS,), rows=TABLE, **options):
    def model():
        return Net(forward, a=nn.EmbeddingBag(rows, WIDTH, **options), b=linear())

    def batch():
        return {"x": words(*shape)["x"] % rows, "y": floats(1)["x"]}

    return case(model, batch, lambda m, batch: (m(batch["x"]) - batch["y"]).square())


def by_offsets(m, x):
    return m.a(x.flatten(), torch.arange(0, x.numel() + m.a.include_last_offset, x.shape[1]))


def in_several_bags(m, x):
    return m.a(x.flatten(0, 1)).view(len(x), -1)


def two_bags():
    tables = {name: nn.EmbeddingBag(TABLE, WIDTH) for name in "ab"}
    return Net(lambda m, x: m.a(x) * m.b(x.flip(1) // 2), **tables)


LAYERS = {
    "attention with masks and weights": attention(with_its_weights),
    "time-first attention": attention(time_first, batch_first=False),
    "cross-attention": attention(across),
    "wide cross-attention": attention(across, WIDE),
    "attention used in two ways": attention(
        lambda m, x, padding: across(m, m.a(x, x, x)[0], padding), WIDE, bias=False
    ),
    "attention with three inputs": attention(lambda m, x, _: m.a(x, x.sin(), x.cos())[0], WIDE),
    "attention with kdim and vdim": attention(
        lambda m, x, padding: m.a(x, x[..., :3], x[..., 2:], padding)[0], kdim=3, vdim=6
    ),
    "attention with extra keys": attention(with_its_weights, add_bias_kv=True, add_zero_attn=True),
    "causal attention": attention(
        lambda m, x, _: m.a(x, x, x, None, False, future(), is_causal=True)[0]
    ),
    "attention with a mask for each row": attention(masked_by_row),
    "attention with a learnt mask": attention(
        lambda m, x, _: m.a(x, x, x, None, False, m.mask)[0],
        parts=lambda: {"mask": bare(TOKENS, TOKENS)},
    ),
    "encoder": case(
        lambda: Net(lambda m, x, padding: m.a(x, future(), padding), a=encoder()),
        padded,
        masked_squares,
    ),
    "encoder in eval mode": case(
        lambda: Net(lambda m, x, padding: m.a(x, None, padding), a=encoder()).eval(),
        padded,
        masked_squares,
    ),
    "time-first encoder": case(time_first_encoder, padded, masked_squares),
    "transformer": case(partial(transformer, True), partial(padded, WIDE), masked_squares),
    "time-first transformer": case(
        partial(transformer, False), partial(padded, WIDE), masked_squares
    ),
    "T5": case(t5, text, t5_loss),
    "Swin": case(swin, models.classes, swin_loss),
    "parameters in where": case(
        lambda: Net(
            lambda m, x: torch.where(x > 0.5, m.p, x) * x.where(future()[:, 1:2], m.q),
            p=bare(WIDTH),
            q=bare(TOKENS, 1),
        )
    ),
    "slices of a weight": case(
        lambda: Net(
            lambda m, x: F.linear(x, m.w[3:35]) * F.linear(x.sin(), m.w[8:]) + m.w[2:7],
            w=bare(40, WIDE),
        ),
        lambda: floats(TOKENS, WIDE),
    ),
    "transposed convolutions": case(
        lambda: nn.Sequential(
            nn.ConvTranspose2d(2, 4, (3, 2), 2, padding=1, output_padding=(1, 0)),
            nn.ConvTranspose2d(4, 6, 2, output_padding=1, groups=2, dilation=(2, 3)),
        ),
        lambda: floats(2, 3, 4),
    ),
    "wide transposed convolutions": case(
        lambda: nn.Sequential(
            nn.ConvTranspose3d(WIDE, 16, (1, 2, 2), 2),
            nn.Flatten(2),
            nn.ConvTranspose1d(16, 4, 3, bias=False),
        ),
        lambda: floats(WIDE, 1, 1, 2),
    ),
    "InstanceNorm": case(
        lambda: nn.Sequential(
            nn.InstanceNorm2d(2, affine=True),
            nn.Conv2d(2, 3, 2),
            nn.InstanceNorm2d(3, affine=True, track_running_stats=True).eval(),
        ),
        lambda: floats(2, 3, 4),
    ),
    "PReLU": case(lambda: nn.Sequential(linear(), nn.PReLU(TOKENS), linear(), nn.PReLU())),
    **{
        f"EmbeddingBag, {mode}, {name}": bag(forward, mode=mode, **options)
        for mode in ("sum", "mean", "max")
        for name, forward, options in [
            ("plain", lambda m, x: m.a(x), {}),
            ("padded", lambda m, x: m.b(m.a(x)), {"padding_idx": -TABLE}),
            ("by offsets", by_offsets, {"padding_idx": 0, "include_last_offset": mode == "sum"}),
        ]
    },
    "weighted EmbeddingBag": bag(
        lambda m, x: m.a(x, per_sample_weights=m.b(m.a(x))[:, :TOKENS].contiguous()),
        mode="sum",
        padding_idx=0,
    ),
    "several bags in a row": bag(in_several_bags, (3, 4), sparse=True),
    "bags from a small table": bag(in_several_bags, (3, 4), rows=7),
    "bags tied to a head": bag(lambda m, x: F.linear(m.a(x), m.a.weight)),
    "bags from two tables": case(two_bags, lambda: words(TOKENS)),
    "checkpointed encoder": case(
        lambda: Net(
            lambda m, x, padding: recomputed(m.b, recomputed(m.a, x, None, padding)),
            a=encoder(),
            b=nn.utils.parametrizations.weight_norm(linear()),
        ),
        padded,
        masked_squares,
    ),
    "nested checkpoints": case(
        lambda: Net(
            lambda m, x: recomputed(lambda x: m.a(recomputed(m.b, m.a(x).tanh())), x),
            a=linear(),
            b=nn.Sequential(linear(), nn.GELU()),
        )
    ),
    "checkpointed LoRA": case(lambda: checkpointing(models.lora()), text, models.next_token),
    "checkpointed T5": case(lambda: checkpointing_by_its_older_name(t5()), text, t5_loss),
}
