"""A task of your own: tell what kind of value a form field holds.

python field_kinds.py > fields.jsonl
surefoot train --task field_kinds:FieldKinds --train fields.jsonl --out run
echo "4 May 2031" | surefoot predict run --task field_kinds:FieldKinds
"""

import json
import random

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import surefoot


class Classifier(nn.Module):
    def __init__(self, labels: list[str], width: int, dropout: float):
        super().__init__()
        self.labels = labels
        self.bytes = nn.Embedding(257, width, padding_idx=0, sparse=True)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, len(labels)))

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        """codes: [fields, longest], 0 for padding. Returns [fields, labels]."""
        return self.head(self.bytes(codes).sum(1) / (codes > 0).sum(1, keepdim=True).clamp(min=1))


def encode(texts: list[str]) -> torch.Tensor:
    codes = [torch.tensor(list(text.encode()), dtype=torch.long) + 1 for text in texts]
    return pad_sequence(codes, batch_first=True)


class FieldKinds(surefoot.Task):
    metric = "accuracy"
    label_field = "label"
    padded = True

    # `--set options.width=64` and `--set model.dropout=0` arrive here.
    def __init__(self, width: int = 32, dropout: float = 0.1):
        self.width, self.dropout = width, dropout

    def check(self, record):
        text, label = record.get("text"), record.get("label")
        if not isinstance(text, str) or not isinstance(label, str):
            raise surefoot.BadExample("missing-field", 'A row needs "text" and "label" strings.')
        return surefoot.Example({"text": text, "label": label}, key=text)

    def defaults(self, train):
        return {"optim.lr": 0.02, "train.epochs": 5}

    def build(self, spec):
        return Classifier(spec["labels"], self.width, self.dropout)

    def collate(self, model, rows):
        number = {label: place for place, label in enumerate(model.labels)}
        labels = [number.get(label, -1) for label in rows["label"].to_pylist()]
        return encode(rows["text"].to_pylist()), torch.tensor(labels)

    def loss(self, model, batch):
        codes, labels = batch
        total = nn.functional.cross_entropy(model(codes), labels, ignore_index=-1, reduction="sum")
        return total, (labels >= 0).sum()

    def count(self, model, batch):
        codes, labels = batch
        right = int((model(codes).argmax(1) == labels).sum())
        return {**super().count(model, batch), "right": right}

    def scores(self, counts):
        return {"accuracy": 100 * counts["right"] / counts["examples"]}

    def predict(self, model, inputs):
        texts = [one if isinstance(one, str) else one.get("text") for one in inputs]
        if not all(isinstance(text, str) for text in texts):
            raise surefoot.BadExample("missing-field", 'A record needs a "text" string.')
        best = model(encode(texts).to(model.bytes.weight.device)).argmax(1).tolist()
        return [{"text": t, "label": model.labels[n]} for t, n in zip(texts, best, strict=True)]


def sample_rows(count: int):
    chance = random.Random(0)
    for _ in range(count):
        word = "".join(chance.choices("abcdefghiklmnoprstuv", k=chance.randint(3, 9)))
        month = chance.choice(["Jan", "March", "May", "Sept", "December"])
        kinds = {
            "email": f"{word}@example.org",
            "date": f"{chance.randint(1, 28)} {month} {chance.randint(1950, 2040)}",
            "amount": f"${chance.uniform(0, 9999):,.2f}",
            "name": word.capitalize(),
        }
        label = chance.choice(list(kinds))
        yield {"text": kinds[label], "label": label}


if __name__ == "__main__":
    for row in sample_rows(2000):
        print(json.dumps(row))
