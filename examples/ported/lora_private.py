"""A transformers classifier with LoRA. Name another pretrained model on the command line."""

import csv
import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import dplib

name = sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(name)
collate = DataCollatorWithPadding(tokenizer)


def read(path: str) -> Any:
    rows = csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines())
    return [{**tokenizer(row["text"], truncation=True), "label": int(row["label"])} for row in rows]


base = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=30)
loader = DataLoader(read("reviews-train.csv"), batch_size=200, shuffle=True, collate_fn=collate)
plan: Any = {"population": 2000, "epsilon": 3, "delta": 1e-5, "epochs": 3}
loader = dplib.PrivateLoop(model, dplib.per_sample_loss, loader, **plan)

for _ in range(3):
    for batch in loader:
        optimizer.zero_grad()
        loader.backward(batch)
        optimizer.step()
        scheduler.step()

loader.release().save("reviews-release")
test = collate(read("reviews-test.csv"))
with torch.no_grad():
    guesses = model.eval()(**test).logits.argmax(1)
print(f"accuracy {(guesses == test['labels']).float().mean():.2f}")
