"""What runs in a worker process. This is where torch is first imported."""

import random
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from surefoot import machine
from surefoot.checkpoints.store import Store
from surefoot.data.corpus import Corpus
from surefoot.errors import InputError
from surefoot.events import event, ignore
from surefoot.parallel.group import Group
from surefoot.processes import Parent
from surefoot.tasks.base import Spec
from surefoot.tasks.saved import SavedModel
from surefoot.tensors import digest, pick_device
from surefoot.training import evaluation
from surefoot.training.job import Job
from surefoot.training.loop import Loop
from surefoot.training.optimizer import Optimizer
from surefoot.training.reconcile import reconcile
from surefoot.training.state import State
from surefoot.training.step import Learner, NotFinite


def train(job: Job, rank: int, meeting_place: Path) -> dict[str, Any] | None:
    """Set up, wait for the supervisor's word, and train. Rank 0 returns the outcome."""
    settings, store = job.settings, Store(job.folder / "checkpoints")
    device = _set_up(settings.device, rank)
    spec, model = _build(job, store)
    optimizer = Optimizer(model.to(device), settings.optim)
    state = State.new(settings)
    if job.resume_from is not None:
        model.load_state_dict(store.load(job.resume_from, "model"))
        optimizer.load_state_dict(store.load(job.resume_from, "optimizer"))
        state = State.from_dict(store.load(job.resume_from, "state"))
    best_model = SavedModel(job.folder / "model", settings.recipe, spec)
    exported = None if job.resume_from is None else best_model.best()
    group = Group.join(rank, settings.parallel.workers or 1, device, meeting_place)
    group.follow_leader([*model.parameters(), *model.buffers()])

    # Nothing has been written so far, so a model that cannot be built damages no run.
    parameters = sum(parameter.numel() for parameter in model.parameters())
    Parent.send(event("ready", parameters=parameters, device=device.type, totals=state.totals()))
    Parent.wait()

    learner = Learner(settings.recipe.create(), model, optimizer, group, settings)
    emit = Parent.send if group.leads else ignore
    loop = Loop(job, learner, state, best_model, emit, lambda: bool(Parent.stop_signal))
    reconcile(loop, exported)
    try:
        loop.run()
    except NotFinite:
        if not group.leads:
            return None  # rank 0 reports it, once it has saved
        if all(p.isfinite().all() for p in model.parameters()):
            loop.save()
        raise
    outcome = {"weights_sha256": digest(model.state_dict()), "dev": _final_scores(loop)}
    outcome |= {"reason": "signal" if loop.stopping else loop.reason_to_end()}
    return state.totals() | outcome | {"signal": Parent.stop_signal}


def rehearse(job: Job) -> None:
    """Build the model as `train` would, so that `check` meets the same errors."""
    _set_up(job.settings.device, 0)
    _build(job, Store(job.folder / "checkpoints"))


def count_share(
    saved: SavedModel, corpus: Corpus, parts: int, device_name: str, dtype: str, part: int
) -> Counter[str]:
    """Evaluate one share of a corpus, for `surefoot eval`."""
    task, device = saved.recipe.create(), _set_up(device_name, part)
    batches = evaluation.batches_of(corpus, part, parts, task.padded, None)
    with evaluation.precision(device, dtype):
        return evaluation.count(task, saved.load().to(device), batches, device)


def _set_up(device: str, rank: int) -> torch.device:
    torch.set_flush_denormal(True)  # arithmetic on numbers below 1e-38 is many times slower
    return pick_device(device, rank)


def _build(job: Job, store: Store) -> tuple[Spec, nn.Module]:
    task = job.settings.recipe.create()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(job.settings.seed)
    if job.resume_from is None:
        spec = task.describe(job.train)
        return spec, task.build(spec).train()
    spec = store.load(job.resume_from, "spec")
    try:
        return spec, task.build(spec).train()
    except InputError:  # the pretrained model is gone, but the run's own has the same shape
        if not (job.folder / "model").exists():
            raise
        return spec, task.load(spec, job.folder / "model").train()


def _final_scores(loop: Loop) -> dict[str, Any] | None:
    """The best model's scores on the whole dev set."""
    best, job = loop.state.best, loop.job
    if loop.stopping or best is None:
        return None
    if best["examples"] == job.dev.examples:
        return {key: value for key, value in best.items() if key not in ("step", "metric", "score")}
    loop.emit(event("final-evaluation", examples=job.dev.examples))
    model = loop.learner.model
    if best["step"] != loop.state.step:
        for parameter in model.parameters():  # so that two models are never held at once
            parameter.data = parameter.new_empty(0)
        machine.release_memory()
        model = loop.best_model.load().to(loop.group.device)
    return loop.score(model, job.dev)
