"""Building or restoring everything that a worker needs to train. It writes nothing to the run."""

import math
import os
import random
import socket
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import torch
from torch import nn

from surefoot.checkpoints.store import Store, StoredCheckpoint
from surefoot.comm import gpu_lock
from surefoot.comm.collectives import Group
from surefoot.comm.dtensors import is_sharded
from surefoot.comm.rank_info import RankInfo
from surefoot.config.schema import memory_limit
from surefoot.data.rows import sizes
from surefoot.data.sampler import Position
from surefoot.errors import InputError
from surefoot.events import Event, Listener, incident, notice
from surefoot.inference.scorer import warm_up_imports
from surefoot.optim.lr_schedule import Duration
from surefoot.run import initial_model
from surefoot.run.freezing import freeze
from surefoot.run.job import Job
from surefoot.run.provenance import provenance
from surefoot.tasks import lora
from surefoot.tasks.base import Spec, new_spec
from surefoot.tasks.lora import adapter_files
from surefoot.tasks.model_folder import SavedModel, read_metadata
from surefoot.tasks.stored_state import load_stored_state
from surefoot.training.checkpointer import Checkpointer
from surefoot.training.state import State
from surefoot.training.steering import steer
from surefoot.training.trainer import Trainer
from surefoot.utils import oom, resources
from surefoot.utils.run_paths import CHECKPOINTS, MODEL
from surefoot.utils.tensors import pick_device

_BLOCKS_TO_SEARCH = 48  # about 3 MB of rows, from all over the corpus


class Prepared(NamedTuple):
    trainer: Trainer
    state: State
    checkpointer: Checkpointer
    notices: list[Event]


def set_up_device(device: str, rank_info: RankInfo | None = None) -> torch.device:
    """Return this process's device, and lock a free GPU for it if necessary."""
    torch.set_flush_denormal(True)  # arithmetic on numbers below 1e-38 is many times slower
    gpu = rank_info.gpu if rank_info else 0
    claims_gpu = rank_info and rank_info.claims_gpu and device != "cpu"
    if claims_gpu and (count := torch.cuda.device_count()):
        gpu = gpu_lock.claim(gpu, count)
    return pick_device(device, gpu)


def prepare(
    job: Job,
    group: Group,
    emit: Listener,
    trainer_class: type[Trainer] = Trainer,
    checkpointer_class: type[Checkpointer] = Checkpointer,
) -> Prepared:
    """Build the model, restore the checkpoint if there is one, and fit the batch to memory.

    Every rank of `group` must call it.
    """
    store, step = Store(job.folder / CHECKPOINTS), job.resume_from
    spec, model, notices = _build(job, store, group)
    task, dtype = job.settings.task_config.create(), job.settings.precision.dtype
    trainer_class.place(model, group)
    spec, task_notices = task.prepare_model(model, spec, job.train, dtype)
    if not job.dev.labels:  # labelled dev data is checked against the training labels instead
        task_notices = task_notices + task.check_test_set(spec, job.dev)
    if step is not None and job.weights_from:  # only on rank 0, which broadcasts the weights later
        _load_weights(job, model, spec, StoredCheckpoint(step, job.weights_from))
    trainer = trainer_class(job, model, group)
    if step is None:
        state = State.new(job.settings)
    elif group.broadcast_json(bool(job.weights_from)):
        state = _state_at(job, trainer, step)
        message = (
            f"No checkpoint is intact. Resuming from step {step:,}'s weights in "
            f"{job.weights_from}, with a fresh optimizer and a new warm-up."
        )
        notices.append(incident("weights-only", message, step=step))
    else:
        parts = trainer.restore(StoredCheckpoint(step, store.path(step)))
        trainer.load_state_dict(parts["guard"])
        state = State.from_dict(parts["state"])
    notices += steer(job, trainer, state)
    group.broadcast(one for one in (*model.parameters(), *model.buffers()) if not is_sharded(one))

    memory_setup = [min(group.all_gather_json(memory_limit(job.settings))), group.size]
    if state.memory_setup != memory_setup:  # the learned micro-batch size is now void
        state.memory_setup = memory_setup
        trainer.guard.reset_memory_limits()
    trainer.on_train_start()
    fit_to_memory(job, trainer)
    columns = {k: one for k, one in job.settings.data.columns.items() if isinstance(one, str)}
    best_model = SavedModel(
        job.folder / MODEL, job.settings.task_config, spec, columns, provenance(job)
    )
    checkpointer = checkpointer_class(job, trainer, state, best_model, emit)
    notices += task_notices + checkpointer.check_disk_space() + _setup_notices(job, trainer)
    return Prepared(trainer, state, checkpointer, notices)


def fit_to_memory(job: Job, trainer: Trainer) -> None:
    """Set the worker's memory limit, and find the largest micro-batch that fits within it."""
    trainer.guard.cap_micro_batch(job.max_micro_batch)
    with trainer.forward_passes():
        warm_up_imports(trainer.task, trainer.model, trainer.group.device, job.dev, job.train)
    trainer.guard.memory_limit = _memory_limit_of_worker(job, trainer.group)
    trainer.fit_to_memory(_worst_micro_batch(job, trainer))
    oom.free_memory()
    oom.trim_heap()


def rebuild_model(job: Job, spec: Spec) -> nn.Module:
    """Build a model whose weights the caller is about to overwrite."""
    model = initial_model.rebuild(job.settings.task_config, spec, job.folder)
    freeze(model, job.settings.model.freeze)
    return model


def _build(job: Job, store: Store, group: Group) -> tuple[Spec, nn.Module, list[Event]]:
    """Seed the generators, and return the model's spec, the model, and any notices."""
    task = job.settings.task_config.create()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(job.settings.seed)
    if job.resume_from is None:
        spec, model, notices = initial_model.build(job.settings, new_spec(task, job.train))
        return spec, model, notices + freeze(model, job.settings.model.freeze)
    stored = _stored_spec(job, store, job.resume_from) if group.is_main else {}
    if "model.dropout" in job.began_with and "dropout" in stored:
        stored |= {"dropout": task.describe(job.train)["dropout"]}
    spec = group.broadcast_json(stored)
    return spec, rebuild_model(job, spec), []


def _setup_notices(job: Job, trainer: Trainer) -> list[Event]:
    notices, precision = [], job.settings.precision
    if (limit := trainer.guard.largest_micro_batch) < math.inf:
        message = (
            f"To fit in memory, a batch runs in micro-batches of at most {limit:,.0f} "
            f"{trainer.task.unit}."
        )
        notices.append(notice("micro-batch", message, limit=limit))
    if precision.dtype != "fp32" and precision.rehearse and trainer.group.device.type == "cpu":
        message = f"Emulating a GPU's {precision.dtype} rounding. This is no faster than fp32."
        notices.append(notice("rehearsal", message))
    return notices


def _stored_spec(job: Job, store: Store, step: int) -> Any:
    if job.weights_from == job.folder / MODEL:
        return read_metadata(job.folder / MODEL)["spec"]
    return StoredCheckpoint(step, job.weights_from or store.path(step)).load("spec")


def _load_weights(job: Job, model: nn.Module, spec: Spec, source: StoredCheckpoint) -> None:
    """Restore the weights alone, from a partly intact checkpoint or from `model/`."""
    if source.path != job.folder / MODEL:
        load_stored_state(model, source.load("model"))
    elif lora.KEY in spec:
        adapter_files.load(model, spec[lora.KEY], source.path)
    else:
        saved = SavedModel(source.path, job.settings.task_config, spec)
        model.load_state_dict(saved.load().state_dict())


def _state_at(job: Job, trainer: Trainer, step: int) -> State:
    """Return the state at a step that has only weights. It counts batches to find the position."""
    state, sampler = State.new(job.settings), job.sampler()
    state.step = trainer.guard.steps = step
    for batch in islice(sampler.batches(Position()), step):
        examples, units = trainer.make_batch(batch.pool, batch.indices).totals(set())
        state.position = batch.after
        state.examples, state.units = state.examples + examples, state.units + units
    used = Duration(step, sampler.epochs_at(state.position))
    state.schedule = state.schedule.extended(state.schedule.budget, used, 0)
    state.evaluation_due = True
    return state


def _memory_limit_of_worker(job: Job, group: Group) -> int | None:
    """Return the resident bytes that a CPU worker may use: its own, plus a share of the rest."""
    if group.device.type != "cpu":
        return None
    rank_info, host = job.rank_info, socket.gethostname()
    has_own_supervisor = rank_info.rank == 0 or rank_info.launcher
    pids = [os.getpid(), os.getppid()] if has_own_supervisor else [os.getpid()]
    by_rank = group.all_gather_json([host, resources.memory_in_use(pids)])
    on_this_host = [in_use for its_host, in_use in by_rank if its_host == host]
    if rank_info.servers:  # async ranks have no group, so assume that all on this host are alike
        on_this_host *= rank_info.local_size
    in_use, limit = sum(on_this_host), memory_limit(job.settings)
    if in_use >= limit:
        raise InputError(
            f"The memory limit is {limit / 1e6:,.0f} MB, and the processes need "
            f"{in_use / 1e6:,.0f} MB before they train. Raise memory.limit, or use fewer --workers."
        )
    left = min(limit - in_use, psutil.virtual_memory().available)
    return int(psutil.Process().memory_info().rss + left // len(on_this_host))


def _worst_micro_batch(job: Job, trainer: Trainer) -> pa.Table:
    """Return the largest examples of a sample, as many as one worker would run at once."""
    train, size = job.train, job.settings.batch.size or 1
    size = min(size / trainer.group.size, trainer.micro_batch)
    examples = max(_BLOCKS_TO_SEARCH / len(train.blocks), 2 * size / train.units) * train.examples
    rows = trainer.task.training_windows(train.sample(math.ceil(examples)))
    order = np.argsort(-sizes(rows), kind="stable")
    count = max(1, int(sizes(rows)[order].cumsum().searchsorted(size, "right")))
    return rows.take(np.append(order[:count], order[-1:] if count < len(order) else order[:0]))
