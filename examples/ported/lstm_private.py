"""An LSTM on texts of any length, which a collate function pads."""

import csv
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import dplib

WORDS = 512


def read(path: str) -> Any:
    rows = [*csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines())]
    # Hashed, since a vocabulary that was built from the texts would give their words away.
    words = [[crc32(word.encode()) % WORDS for word in row["text"].split()] for row in rows]
    return [(torch.tensor(ids), int(row["label"])) for ids, row in zip(words, rows, strict=True)]


def collate(items: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor, Tensor]:
    texts, labels = zip(*items, strict=True)
    lengths = torch.tensor([len(text) for text in texts])
    return pad_sequence([*texts], batch_first=True), lengths, torch.tensor(labels)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, 2)
        self.lstm = nn.LSTM(16, 16, batch_first=True)

    def forward(self, texts: Tensor, lengths: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(texts))
        is_word = torch.arange(texts.shape[1]) < lengths[:, None]
        return self.head((states * is_word[..., None]).sum(1) / lengths[:, None])


def loss(net: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    texts, lengths, labels = batch
    return nn.functional.cross_entropy(net(texts, lengths), labels, reduction="none")


net = Classifier()
optimizer = torch.optim.AdamW(net.parameters(), lr=0.03)
train = read("reviews-train.csv")
loader = DataLoader(train, batch_size=200, shuffle=True, collate_fn=collate)
loader = dplib.PrivateLoop(net, loss, loader, population=2000, epsilon=3, delta=1e-5, epochs=3)

for _ in range(3):
    for batch in loader:
        optimizer.zero_grad()
        loader.backward(batch)
        optimizer.step()

loader.release().save("reviews-release")
texts, lengths, labels = collate(read("reviews-test.csv"))
print(f"accuracy {(net(texts, lengths).argmax(1) == labels).float().mean():.2f}")
