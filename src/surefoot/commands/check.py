"""`check`: a dry run of `train` up to its first steps, which reports problems and does not stop."""

from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any

from surefoot.config.schema import Settings
from surefoot.data.corpus import Problem
from surefoot.data.split_checks import doubtful_rows, labels_only_in_dev, rows_in_both
from surefoot.errors import InputError
from surefoot.events import Event, Listener
from surefoot.launch.command_workers import dry_run
from surefoot.run.datasets import open_cache
from surefoot.run.folder import RunFolder
from surefoot.run.job import job_notices, run_folder
from surefoot.run.remote import with_local_inputs, with_run_downloaded
from surefoot.run.resume import read_datasets, resolve_job
from surefoot.utils import resources
from surefoot.utils.subprocesses import ProcessPool


def check(
    given: Settings, fresh: bool, on_problem: Callable[[Problem], None], listener: Listener
) -> dict[str, Any]:
    """Return the verdict. Bad rows go to `on_problem` one by one, since there can be millions."""
    given = with_local_inputs(with_run_downloaded(given, listener), fresh, listener)
    folder, fresh = RunFolder(run_folder(given)), fresh or not given.out
    notes: list[str] = []

    def on_event(entry: Event) -> None:
        if entry["kind"] == "notice":
            notes.append(entry["message"])
        else:
            listener(entry)

    with open_cache(given, on_event) as cache:
        inputs = read_datasets(folder, given, cache, fresh)
        problems = inputs.problems()
        train, dev = inputs.splits["train"], inputs.splits.get("dev")
        data_format = given.task_config.create().build_data_format()
        for name, corpus in inputs.splits.items():
            if corpus.examples and (find := data_format.doubts(corpus)):
                problems = chain(problems, doubtful_rows(name, corpus, find))
        if dev and train.examples:
            problems = chain(
                problems, labels_only_in_dev(train, dev, data_format), rows_in_both(train, dev)
            )
        codes: Counter[str] = Counter()

        def found(problem: Problem) -> None:
            codes[problem["code"]] += 1
            on_problem(problem)

        for problem in problems:
            found(problem)

        obstacles = list(inputs.obstacles(given.guard.max_bad_fraction, shown=True))
        try:
            if given.out:
                folder.check_usable()
            if not obstacles:
                job, _ = resolve_job(folder, given, inputs, cache, fresh)
                notes += [one["message"] for one in job_notices(job, inputs)]
                with ProcessPool(1, resources.threads()) as pool:
                    events, diagnosis = next(pool.map(dry_run, [job]))
                for entry in events:
                    if "problem" in entry:
                        found(entry["problem"])
                    elif entry["code"] != "loss-scale":  # the loss scale starts too high on purpose
                        notes.append(entry["message"])
                obstacles += [diagnosis] if diagnosis else []
        except InputError as error:
            obstacles.append(str(error))
    splits = {
        name: {
            "files": len(corpus.entries),
            "examples": corpus.examples,
            "units": corpus.units,
            "excluded": corpus.rejected,
            "labels": dict(sorted(corpus.labels.items())),
        }
        for name, corpus in inputs.splits.items()
    }
    verdict = {"ok": not obstacles, "obstacles": obstacles, "notes": notes, "counts": dict(codes)}
    return verdict | {"unit": given.task_config.create().unit, "splits": splits}
