"""The models of `benchmarks.layers`, with random weights, no dropout and a width of about 256."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads import Workload, llama
from dplib.privacy.clipping import Batch

_WIDTH, _HEADS, _LAYERS = 256, 4, 2
_ROWS, _TOKENS, _VOCABULARY, _CLASSES = 32, 64, 2048, 10
_LAYER: dict[str, Any] = {"d_model": _WIDTH, "nhead": _HEADS, "dim_feedforward": 1024, "dropout": 0}


def _classified(model: nn.Module, inputs: Tensor) -> Workload:
    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        output = model(batch["x"])
        return F.cross_entropy(getattr(output, "logits", output), batch["y"], reduction="none")

    return Workload(
        model.train(), loss_fn, {"x": inputs, "y": torch.randint(_CLASSES, (len(inputs),))}
    )


def _padded_ids(rows: int = _ROWS, vocabulary: int = _VOCABULARY) -> Tensor:
    """Rows of half to full length, which are padded with zeros."""
    lengths = torch.linspace(_TOKENS // 2, _TOKENS, rows)[:, None]
    return torch.randint(1, vocabulary, (rows, _TOKENS)) * (torch.arange(_TOKENS) < lengths)


class _TextClassifier(nn.Module):
    """Embeds the tokens, runs `body` with their padding mask, and classifies the mean."""

    def __init__(self, body: nn.Module, batch_first: bool = True) -> None:
        super().__init__()
        self.embed, self.body = nn.Embedding(_VOCABULARY, _WIDTH), body
        self.head, self.batch_first = nn.Linear(_WIDTH, _CLASSES), batch_first

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids if self.batch_first else ids.T)
        return self.head(self.encode(x, ids == 0).mean(1 if self.batch_first else 0))

    def encode(self, x: Tensor, padding: Tensor) -> Tensor:
        return self.body(x, src_key_padding_mask=padding)


class _Unmasked(_TextClassifier):
    """Opacus's attention cannot take the padding mask that an encoder hands it."""

    def encode(self, x: Tensor, padding: Tensor) -> Tensor:
        return self.body(x)


class _Attending(_TextClassifier):
    def encode(self, x: Tensor, padding: Tensor) -> Tensor:
        return self.body(x, x, x, key_padding_mask=padding)[0]


class _Decoding(_TextClassifier):
    def encode(self, x: Tensor, padding: Tensor) -> Tensor:
        future = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device, x.dtype)
        masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), padding)
        return self.body(x, x, tgt_mask=future, **masks)


class _Checkpointed(_TextClassifier):
    def encode(self, x: Tensor, padding: Tensor) -> Tensor:
        for layer in self.body.get_submodule("layers").children():
            x = checkpoint(layer, x, None, padding, use_reentrant=False)
        return x


def attention() -> Workload:
    layer = nn.MultiheadAttention(_WIDTH, _HEADS, batch_first=True)
    return _classified(_Attending(layer), _padded_ids())


def encoder(kind: type[_TextClassifier] = _TextClassifier, batch_first: bool = True) -> Workload:
    layer = nn.TransformerEncoderLayer(**_LAYER, batch_first=batch_first)
    body = nn.TransformerEncoder(layer, _LAYERS, enable_nested_tensor=False)
    return _classified(kind(body, batch_first), _padded_ids())


def encoder_decoder() -> Workload:
    body = nn.Transformer(**_LAYER, num_encoder_layers=1, num_decoder_layers=1, batch_first=True)
    return _classified(_Decoding(body), _padded_ids())


def t5() -> Workload:
    from transformers.models.t5.configuration_t5 import T5Config
    from transformers.models.t5.modeling_t5 import T5ForConditionalGeneration

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        ids, labels = batch["ids"], batch["labels"]
        logits = model(ids, ids != 0, decoder_input_ids=labels.roll(1, 1), use_cache=False).logits
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return losses.view_as(labels).mean(1)

    sizes: dict[str, Any] = {"d_model": _WIDTH, "d_ff": 1024, "num_heads": _HEADS}
    config = T5Config(vocab_size=_VOCABULARY, num_layers=_LAYERS, dropout_rate=0.0, **sizes)
    batch = {"ids": _padded_ids(), "labels": torch.randint(_VOCABULARY, (_ROWS, _TOKENS // 2))}
    return Workload(T5ForConditionalGeneration(config).train(), loss_fn, batch)


def swin() -> Workload:
    """Two stages, of widths 128 and 256, on images of 64 by 64 pixels."""
    from transformers.models.swin.configuration_swin import SwinConfig
    from transformers.models.swin.modeling_swin import SwinForImageClassification

    sizes: dict[str, Any] = {"embed_dim": 128, "depths": [2, 2], "num_heads": [4, 8]}
    sizes |= {"image_size": 64, "window_size": 4, "num_labels": _CLASSES}
    model = SwinForImageClassification(SwinConfig(drop_path_rate=0.0, **sizes))
    return _classified(model, torch.randn(_ROWS // 2, 3, 64, 64))


def checkpointed_llama() -> Workload:
    workload = llama()
    inner: Any = workload.model.inner
    inner.activation_checkpointing_enable()
    return Workload(workload.model, workload.loss_fn, workload.batch)


def _convolutions(
    after: Callable[[int], nn.Module], wrap: Callable[[nn.Module], nn.Module] = lambda layer: layer
) -> Workload:
    """Three strided convolutions, up to 256 channels, each with `after` behind it."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 64), (64, 128), (128, _WIDTH)):
        layers += [wrap(nn.Conv2d(inputs, outputs, 4, 2, 1)), after(outputs)]
    model = nn.Sequential(*layers, nn.Flatten(), wrap(nn.Linear(16 * _WIDTH, _CLASSES)))
    return _classified(model, torch.randn(2 * _ROWS, 3, 32, 32))


def _instance_norm(channels: int) -> nn.Module:
    return nn.Sequential(nn.InstanceNorm2d(channels, affine=True), nn.ReLU())


def upsampler() -> Workload:
    """Three transposed convolutions, from 256 channels of 4 by 4 to an image of 32 by 32."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((_WIDTH, 128), (128, 64), (64, 3)):
        layers += [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), nn.ReLU()]

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        return (model(batch["code"]) - batch["image"]).square().mean((1, 2, 3))

    rows = 2 * _ROWS
    batch = {"code": torch.randn(rows, _WIDTH, 4, 4), "image": torch.randn(rows, 3, 32, 32)}
    return Workload(nn.Sequential(*layers[:-1]), loss_fn, batch)


class _ByOffsets(nn.Module):
    """Opacus takes bags only by their offsets, and holds a whole table for each row."""

    def __init__(self, bag: nn.Module) -> None:
        super().__init__()
        self.bag = bag

    def forward(self, ids: Tensor) -> Tensor:
        return self.bag(ids.flatten(), torch.arange(0, ids.numel(), _TOKENS, device=ids.device))


def bag_of_words(vocabulary: int = 20_000, rows: int = 1024, by_offsets: bool = False) -> Workload:
    bag: nn.Module = nn.EmbeddingBag(vocabulary, _WIDTH, padding_idx=0)
    bag = _ByOffsets(bag) if by_offsets else bag
    model = nn.Sequential(bag, nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _CLASSES))
    return _classified(model, _padded_ids(rows, vocabulary))


MODELS: dict[str, Callable[[], Workload]] = {
    "attention": attention,
    "encoder": encoder,
    "encoder-unmasked": partial(encoder, _Unmasked),
    "encoder-time-first": partial(encoder, batch_first=False),
    "encoder-decoder": encoder_decoder,
    "t5": t5,
    "swin": swin,
    "conv-transpose": upsampler,
    "instance-norm": partial(_convolutions, _instance_norm),
    "prelu": partial(_convolutions, nn.PReLU),
    "spectral-norm": partial(_convolutions, lambda _: nn.LeakyReLU(0.2), spectral_norm),
    "embedding-bag": bag_of_words,
    "embedding-bag-offsets": partial(bag_of_words, _VOCABULARY, 256, by_offsets=True),
    "checkpointed-encoder": partial(encoder, _Checkpointed),
    "checkpointed-llama": checkpointed_llama,
}
