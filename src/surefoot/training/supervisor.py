"""The process that the user starts. It owns the run folder and the event log, and has no torch."""

import os
import signal
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from surefoot import machine
from surefoot.data.cache import Cache
from surefoot.data.entry import CacheDamaged
from surefoot.errors import Stopped
from surefoot.events import Event, EventLog, Listener, event, incident, notice
from surefoot.files import is_disk_full
from surefoot.processes import Crew, Deferred, HelperLost, on_stop_signal
from surefoot.tasks.registry import remember
from surefoot.tasks.saved import damage_in
from surefoot.training.folder import FORMAT, RunFolder
from surefoot.training.inputs import Inputs, open_cache
from surefoot.training.job import BUDGETS, Job, remarks, run_folder
from surefoot.training.restarts import Restarts
from surefoot.training.resume import read_inputs, take_up
from surefoot.training.settings import Settings

_WORKER = Deferred("surefoot.training.worker", "train")
_LIMITS = (*BUDGETS, "train.patience")


def train(given: Settings, fresh: bool, listener: Listener) -> dict[str, Any]:
    """Train or resume, and return the summary."""
    supervisor = _Supervisor(given, fresh, listener)
    try:
        return supervisor.attempt()
    except CacheDamaged as damage:
        supervisor.emit(incident("cache-damaged", f"{damage} It was read again."))
        return supervisor.attempt()


def _already_finished(folder: RunFolder, job: Job) -> dict[str, Any] | None:
    summary = folder.summary()
    if summary and summary["status"] == "finished" and not any(damage_in(folder.model)):
        same = summary["limits"] == _limits(job.settings) and summary["steps"] == job.resume_from
        return summary if same else None
    return None


def _limits(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in settings.flat().items() if key in _LIMITS}


class _Supervisor:
    _inputs: Inputs
    _job: Job
    _quarantine: EventLog

    def __init__(self, given: Settings, fresh: bool, listener: Listener) -> None:
        self._given, self._fresh, self._listener = given, fresh, listener
        self._folder = RunFolder(run_folder(given))
        self._signals: list[int] = []
        self._totals: dict[str, Any] = {}
        self._memory = self._peak_memory = self._failed_in_model = 0
        self._restarts = Restarts()
        self._log: EventLog | None = None
        """None until the first write to the run folder."""
        self._pending: list[Event] = []
        """Events from before the log was open."""

    def attempt(self) -> dict[str, Any]:
        folder, given = self._folder, self._given
        folder.check_usable()
        with open_cache(given, self._listener) as cache:
            self._inputs = read_inputs(folder, given, cache, self._fresh)
            self._inputs.require_usable(given.guard.max_bad_fraction)
            with folder.locked():
                self._job, damaged = take_up(folder, given, self._inputs, cache, self._fresh)
                if not damaged and (summary := _already_finished(folder, self._job)):
                    message = f"{folder.path} is finished. Raise its budget to train further."
                    self._listener(notice("already-finished", message))
                    return summary
                return self._run_until_done(damaged, cache)

    def _run_until_done(self, damaged: dict[int, str], cache: Cache) -> dict[str, Any]:
        try:
            with on_stop_signal(self._on_signal):
                while (outcome := self._run_workers(damaged)) is None:
                    job, damaged = take_up(
                        self._folder, self._given, self._inputs, cache, self._fresh
                    )
                    self._job = replace(job, ceiling=self._restarts.ceiling)
        except Stopped:
            if self._log:
                self._end("stopped", {"reason": "signal"})
            raise
        except Exception as error:
            if self._log:
                self._end("failed", {"reason": "error", "error": str(error)})
            raise
        number = outcome.pop("signal") or signal.SIGTERM
        if outcome["reason"] != "signal":
            return self._end("finished", outcome)
        self._end("stopped", outcome)
        raise Stopped(number)

    def _run_workers(self, damaged: dict[int, str]) -> dict[str, Any] | None:
        """None if one was lost, and they are to start again from the last checkpoint."""
        parallel = self._job.settings.parallel
        try:
            with (
                tempfile.TemporaryDirectory(prefix="surefoot-") as scratch,
                Crew(parallel.workers or 1, parallel.threads or 1) as crew,
            ):
                for rank in range(crew.size):
                    crew.call(rank, _WORKER, self._job, rank, Path(scratch) / "meeting")
                self._begin(self._await_ready(crew), damaged)
                return self._follow(crew)
        except HelperLost as loss:
            saved = 0 if self._fresh else max(self._folder.store.steps(), default=0)
            self.emit(self._restarts.after(loss, self._job, saved, self._memory))
            self._memory = 0
            return None

    def _await_ready(self, crew: Crew) -> Event:
        ready: list[Event] = []
        while len(ready) < crew.size:
            if self._signals:
                raise Stopped(self._signals[0])  # there is nothing to save yet
            if message := crew.receive(timeout=0.1):
                ready.insert(len(ready) if message.member else 0, message.body)
        return ready[0]

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise Stopped(number)  # a second Ctrl-C does not wait for the save
        self._signals.append(number)

    def _begin(self, ready: Event, damaged: dict[int, str]) -> None:
        """The first write to the run folder, made only once every worker has its model."""
        job, folder, settings = self._job, self._folder, self._job.settings
        aside, self._fresh = folder.set_aside() if self._fresh else None, False
        folder.begin(self._given, settings, self._inputs, ready["problems"])
        self._log, self._totals = self._log or EventLog(folder.events), ready["totals"]
        self._quarantine = EventLog(folder.quarantine)
        self._failed_in_model = len(ready["problems"])
        self._restarts.micro_batch = ready["micro_batch"]
        task = settings.recipe.create()
        remember(settings.task)
        self.emit(
            event(
                "start",
                format=FORMAT,
                step=self._totals["steps"],
                resumed=job.resume_from is not None,
                unit=task.unit,
                metric=task.metric,
                examples=job.train.examples,
                units=job.train.units,
                dev_examples=job.dev.examples,
                labels=len(job.train.labels),
                parameters=ready["parameters"],
                device=ready["device"],
                precision=settings.precision.dtype,
                workers=settings.parallel.workers,
                threads=settings.parallel.threads,
                batch_size=settings.batch.size,
                limits=_limits(settings),
            )
        )
        if aside:
            self.emit(notice("set-aside", f"The earlier run is now in {aside}."))
        for step, damage in damaged.items():
            self.emit(folder.store.set_aside(step, damage))
        if count := self._inputs.rejected:
            message = f"Bad rows left out: {count:,}. {folder.quarantine} lists them."
            self.emit(notice("bad-rows", message, rows=count))
        while self._pending:
            self._log.write(self._pending.pop(0))
        for remark in [*remarks(job, self._inputs), *ready["remarks"]]:
            self.emit(remark)

    def _follow(self, crew: Crew) -> dict[str, Any]:
        """Pass on the workers' events until all have ended. Returns rank 0's outcome."""
        told = False
        outcomes: dict[int, Any] = {}
        crew.tell("proceed")
        while len(outcomes) < crew.size:
            if self._signals and not told:
                crew.tell("stop", self._signals[0])
                self.emit(notice("stopping", "Saving a checkpoint, then stopping."))
                told = True
            message = crew.receive(timeout=0.1)
            if message and message.kind == "result":
                outcomes[message.member] = message.body
            elif message:
                self._hear(message.body, crew)
        outcome: dict[str, Any] = outcomes[0]
        return outcome

    def _hear(self, entry: Event, crew: Crew) -> None:
        self._totals = entry.pop("totals", self._totals)
        if entry["kind"] == "progress":
            entry["memory"] = self._memory = machine.memory_in_use([os.getpid(), *crew.pids])
            self._peak_memory = max(self._peak_memory, self._memory)
            self._restarts.micro_batch = entry["micro_batch"]
        if problem := entry.pop("problem", None):
            self._quarantine.write(problem)
            self._failed_in_model += 1
            entry |= {key: problem[key] for key in ("split", "file", "line")}
        self.emit(entry)

    def _end(self, status: str, outcome: dict[str, Any]) -> dict[str, Any]:
        """Without an outcome from the workers, the totals are those of the last checkpoint."""
        assert self._log
        summary = {"status": status, **self._totals, "weights_sha256": None, "dev": None, **outcome}
        summary |= {
            "excluded": self._inputs.rejected + self._failed_in_model,
            "incidents": self._log.incidents(),
            "unit": self._job.settings.recipe.create().unit,
            "limits": _limits(self._job.settings),
            "peak_memory": self._peak_memory,
        }
        try:
            summary = self._folder.end(summary)
        except OSError as error:
            if status == "finished" or not is_disk_full(error):
                raise  # otherwise it would hide why the run ended
            self._listener(notice("no-summary", "The disk is full, so there is no summary.json."))
        self.emit(event("end", summary=summary))
        self._quarantine.flush()
        if lost := self._log.unwritten + self._quarantine.unwritten:
            message = f"The disk was full, so the run's logs lack {lost:,} lines."
            self._listener(notice("log-incomplete", message))
        return summary

    def emit(self, entry: Event) -> None:
        if self._log:
            self._log.write(entry)
        else:
            self._pending.append(entry)
        self._listener(entry)
