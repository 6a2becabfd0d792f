"""A regression task with faults to order, for testing the engine without a real model."""

import time

import torch
from torch import nn

import surefoot


def rows(count, slope=2.0):
    return [{"id": f"r{n}", "x": n / count, "y": slope * n / count} for n in range(count)]


class Missing(surefoot.InputError):
    def __init__(self, one, other):
        super().__init__(f"{one} lacks {other}")


class Line(surefoot.Task):
    def __init__(self, fault: str = "", pause: float = 0, eval_pause: float = 0):
        self.fault, self.pause, self.eval_pause = fault, pause, eval_pause

    def check(self, record):
        return surefoot.Example({"x": float(record["x"]), "y": float(record["y"])})

    def defaults(self, train):
        return {"batch.size": 10, "optim.lr": 0.05}

    def build(self, spec):
        return nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.1), nn.Linear(4, 1))

    def collate(self, model, rows):
        return [torch.tensor(rows[name].to_pylist())[:, None] for name in "xy"]

    def loss(self, model, batch):
        x, y = batch
        time.sleep(self.pause if model.training else self.eval_pause)
        if model.training and (x == 0.5).any():
            if self.fault == "bug":
                raise KeyError("a mistake in the task")
            if self.fault == "own":
                raise Missing("a", "b")
        return (model(x) - y).square().sum(), len(x)


def not_a_task():
    return 3
