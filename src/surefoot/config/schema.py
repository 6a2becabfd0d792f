"""Every setting, with its type and meaning. None means that Surefoot or the task chooses.

The docstrings of the fields are the text of docs/settings.md.
"""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
)

from surefoot.comm.rank_info import split_address
from surefoot.data.options import ReadOptions, encoding_named
from surefoot.protocols import Dtype, Remedy
from surefoot.tasks.registry import TaskConfig
from surefoot.utils import resources
from surefoot.utils.units import parse_duration, parse_size

FLAGS = {
    "task": "task",
    "out": "out",
    "train": "data.train",
    "dev": "data.dev",
    "model": "model.name",
    "workers": "parallel.workers",
    "init_from": "model.init_from",
}
"""The settings that have a flag of their own in `train` and `check`."""


def _size(value: object) -> object:
    parse_size(value, needs_unit_below=10**6)
    return value


def _interval(value: int | str) -> int | str:
    if str(value).isdigit() and int(value):
        return int(value)
    parse_duration(value)
    return value


def _duration(value: object) -> object:
    try:
        parse_duration(value)
    except ValueError:
        raise ValueError("It should be a time such as 30s or 10min") from None
    return value


def _address(value: str) -> str:
    split_address(value)
    return value


def _encoding(value: str) -> str:
    try:
        encoding_named(value)
    except (LookupError, ValueError):
        raise ValueError("It should name an encoding, such as cp1252, gbk or utf-16le") from None
    return value


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("It should be a number")
    return value


def _loss_scale(value: object) -> object:
    if value in ("backoff", "logmax") or (type(value) in (int, float) and value > 0):  # type: ignore[operator]
        return value
    raise ValueError("It should be backoff, logmax or a positive number")


def _with_lora(value: object, info: ValidationInfo) -> object:
    if not info.data.get("lora"):
        raise ValueError("It needs model.lora, the rank, such as 16")
    return value


Count = Annotated[int, Field(gt=0), BeforeValidator(_not_a_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_bool)]
Duration = Annotated[str, BeforeValidator(_duration)]
Size = Annotated[int | str, BeforeValidator(_size)]
Paths = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Section(BaseModel):
    """A group of settings: immutable, and with no unknown key."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Model(Section):
    name: str | None = None
    """A preset, a Hugging Face name or a folder (`--model`)."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Replaces all of the model's own dropout rates. 0 turns off all training noise."""
    init_from: str | None = None
    """A run, model, checkpoint or weights file to take the initial weights from (`--init-from`)."""
    freeze: Paths | None = None
    """The [layers to freeze](training.md#freeze-layers), by name, such as `[encoder]`."""
    lora: Count | None = None
    """The rank of [LoRA](lora.md) adapters, such as 16. They are trained in place of the pretrained
    model's weights. Off by default."""
    lora_alpha: Annotated[Positive, AfterValidator(_with_lora)] | None = None
    """An adapter's output is multiplied by this over the rank. By default 32."""
    lora_modules: Annotated[Paths, AfterValidator(_with_lora)] | None = None
    """The layers that get adapters, by the ends of their names, such as `[q, v]`. By default, all
    linear layers but the output layer."""


class Data(Section):
    train: Paths = []
    """The training data: files, folders or globs (`--train`)."""
    dev: Paths = []
    """The dev (validation) data: files, folders or globs (`--dev`). Without it, a fixed part of the
    training data is held out."""
    weights: list[Positive] = []
    """Mixing weights, one for each entry of `data.train`, such as `[9, 1]`."""
    columns: dict[str, str | Count] = {}
    """[Column names](files.md#column-names): for each name that the task reads, the column that has
    it in your files, such as `{text: sentence}`."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """The encoding of data files that have no byte-order mark, such as `cp1252`. By default
    UTF-8."""
    cache_dir: str | None = None
    """The folder of the data cache. By default `surefoot` in the user's cache folder."""
    cache_size: Size = "20GB"
    """The size limit of the data cache. Above it, the least recently used entries are deleted,
    unless a run is using them."""


class Train(Section):
    steps: Count | None = None
    """The most optimizer steps. Training stops at whichever of steps, epochs and minutes is reached
    first. With none set, the task picks the epochs."""
    epochs: Positive | None = None
    """The most passes over the training data. It may be a fraction."""
    minutes: Positive | None = None
    """The most training time, summed over resumes. Evaluation does not count."""
    eval_every: Count | None = None
    """The steps between evaluations. By default, after each tenth of training."""
    eval_examples: Count = 20_000
    """Evaluations during training sample a larger dev set down to about this size. The final
    evaluation uses all of it."""
    patience: Count | None = None
    """Early stopping: stop after this many evaluations with no improvement. Off by default."""
    average: Annotated[float, Field(ge=0, lt=1)] = 0
    """The decay per step of an exponential moving average (EMA) of the weights, such as 0.99. The
    averaged weights are evaluated and kept. 0 turns it off."""


class Batch(Section):
    size: Positive | None = None
    """The global batch size: one optimizer step over all workers, in the task's unit (tokens, or
    seconds of audio)."""
    micro: Positive | None = None
    """The largest micro-batch that one worker runs at once, in the same unit. Gradients are
    accumulated up to `batch.size`, so a lower value saves memory and gives the same gradient."""


class Optim(Section):
    name: Literal["adamw", "adafactor", "scaled-adam", "sgd"] = "adamw"
    """The optimizer. `sgd` updates every parameter. With the others, sparse embedding tables use
    row-wise Adagrad."""
    lr: Positive | None = None
    """The peak learning rate."""
    sparse_lr: Positive | None = None
    """The peak learning rate of row-wise Adagrad, for sparse embedding tables."""
    sparse_eps: Positive | None = None
    """The epsilon of row-wise Adagrad. Gradients well below it move a row only a little."""
    schedule: Literal["linear", "cosine", "inverse-sqrt", "constant", "eden"] = "linear"
    """The learning rate schedule after the warm-up. `linear` and `cosine` decay to zero. `eden` is
    icefall's."""
    warmup: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The fraction of training over which the learning rate rises, such as 0.05."""
    eden_steps: Positive = 7500
    """`eden` multiplies the learning rate by (1 + (step / eden_steps)²)^-0.25."""
    eden_epochs: Positive = 3.5
    """`eden` also multiplies it by (1 + (completed epochs / eden_epochs)²)^-0.25."""
    eden_warmup: Count = 500
    """The steps over which `eden` rises from half the learning rate. It replaces `optim.warmup`."""
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The decay of `adamw`'s moving mean of gradients."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The decay of `adamw`'s moving mean of squared gradients."""
    clip_norm: Annotated[float, Field(ge=0)] = 1.0
    """Gradient clipping: the largest gradient norm. 0 turns clipping off."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """The weight decay of dense matrices, with `adamw` and `adafactor`."""
    reduce: Literal["mean", "sum"] = "mean"
    """With `sum`, the gradient is not divided by the batch's weight (such as its token count).
    Clipping still applies to the mean."""


class Precision(Section):
    dtype: Dtype = "fp32"
    """The precision of the arithmetic (mixed precision). Weights, losses and evaluation stay in
    fp32."""
    rehearse: bool = True
    """On a CPU, emulate fp16 or bf16: round as a GPU would, and compute in fp32. `false` uses the
    CPU's own autocast."""
    loss_scale: Annotated[Literal["backoff", "logmax"] | float, BeforeValidator(_loss_scale)] = (
        "backoff"
    )
    """The loss scaling for fp16: `backoff`, `logmax` or a fixed number."""
    scale_min: Positive = 1
    """The lowest loss scale. A module that overflows even at this scale runs in fp32."""
    scale_max: Positive = 2**24
    """The highest loss scale. `backoff` starts here."""
    step_factor: Annotated[float, Field(gt=1)] = 2
    """An overflow divides the loss scale by this factor, and `backoff` raises it by the same."""
    step_window: Count = 2000
    """`backoff` raises the loss scale after this many steps with no overflow."""
    log_max: float = 16
    """`logmax` keeps the largest scaled gradient under 2 to this power."""
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """The decay of the moving mean in `logmax`."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The decay of the moving standard deviation in `logmax`."""
    overflow_std_dev: float = 3.09
    """The safety margin of `logmax`, in standard deviations."""


class Memory(Section):
    limit: Size | None = None
    """The most RAM for all processes together, such as `2GB`. By default, the container's or the
    machine's."""


class Guard(Section):
    max_bad_fraction: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The run stops if a larger fraction of the rows is bad, since the whole data set is then
    suspect."""
    max_rollbacks: Annotated[int, Field(ge=0)] = 8
    """The most rollbacks. The run stops at the next divergence after that."""
    report_only: list[Remedy] = []
    """The fixes to turn off, such as `[rollback]`. The guard still reports what it finds."""


class Checkpoints(Section):
    every: Annotated[int | str, BeforeValidator(_not_a_bool), AfterValidator(_interval)] = "5min"
    """How often to save: a number of steps, or a time. A run also saves at a new best model, when
    stopped, and at the end."""
    keep_last: Count = 2
    """How many of the newest checkpoints to keep."""
    keep_best: Annotated[int, Field(ge=0)] = 1
    """How many of the best checkpoints to keep as well. `model/` is always kept."""
    max_size: Size | None = None
    """The disk budget of `checkpoints/` and `model/` together, such as `10GB`. It holds during a
    save too."""
    remote_timeout: Duration = "2min"
    """If `out` is a URL: how long to wait for an unreachable bucket, at the start and at the end.
    In between, uploads are retried without a limit."""


class Parallel(Section):
    mode: Literal["sync", "sharded", "local", "async"] = "sync"
    """`sync` all-reduces the gradients at each step. `sharded` gives the same result, and splits
    the weights, gradients and optimizer state among the workers (FSDP2). `local` merges the weights
    every few steps (local SGD). `async` uses parameter servers."""
    workers: Count | None = None
    """The number of training processes (`--workers`). By default, as many as the cores, memory and
    batch size can use."""
    threads: Count | None = None
    """The threads of each worker. By default, the cores divided by the workers."""
    compression: Literal["none", "fp16", "bf16"] = "none"
    """Send gradients, and the weight changes that `local` merges, in 16 bits to halve the
    traffic."""
    timeout: Duration = "10min"
    """A process counts as lost if it is silent, or keeps the others waiting, for this long."""
    join_timeout: Duration = "30min"
    """The timeout before training begins, while processes start, read data and build the model."""
    address: Annotated[str, AfterValidator(_address)] | None = None
    """The host and port of rank 0 or the chief, such as `node1:29500`, if no launcher sets them."""
    local_steps: Count = 50
    """The steps between merges, in `local` mode."""
    merge: Literal["average", "nesterov"] = "average"
    """How `local` mode merges. `nesterov` gives the averaged weight change to an outer optimizer as
    its gradient, as DiLoCo does."""
    outer_lr: Positive = 0.7
    """The learning rate of the outer optimizer, with `nesterov`."""
    outer_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The momentum of the outer optimizer, with `nesterov`."""
    servers: Count = 1
    """The number of parameter servers in `async` mode. The weights are sharded among them."""
    max_staleness: Annotated[int, Field(ge=0)] | None = None
    """The most updates that a gradient may lag behind, in `async` mode. By default 4 for each
    worker, and at least 16."""
    role: Literal["chief", "server", "worker"] | None = None
    """Run this command as one process of an `async` run, whose chief is at `parallel.address`."""
    index: Annotated[int, Field(ge=0), BeforeValidator(_not_a_bool)] = 0
    """The number of this server or worker, from 0, with `parallel.role`."""


class Report(Section):
    tensorboard: bool = True
    """Whether to write `tensorboard/`."""
    trackers: Annotated[
        list[Literal["wandb", "mlflow"]],
        BeforeValidator(lambda v: [v] if isinstance(v, str) else v),
    ] = []
    """The [experiment trackers](trackers.md) to log to: Weights & Biases, MLflow, or both."""
    inspect: bool = True
    """Whether to log sample predictions, fp16 headroom, embeddings and the model's graph."""
    ranking_time: Annotated[float, Field(ge=0), BeforeValidator(_not_a_bool)] = 0.05
    """The most time to spend on ranking training rows by loss, as a fraction of the training time.
    0 turns it off, and so does `report.inspect=false`."""


class Settings(Section):
    task: str = "tagging"
    """`tagging`, `seq2seq`, `speech`, or `module:factory` (`--task`). With `--init-from`, the
    default is that model's task."""
    out: str | None = None
    """The run folder (`--out`): a path or a URL. By default `runs/<task>`."""
    seed: Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_not_a_bool)] = 0
    """The random seed of the initial weights, the data order and dropout."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. `auto` takes a GPU if there is one, unless the model is built for CPUs."""
    model: Model = Model()
    options: dict[str, JsonValue] = {}
    """The task's own settings, listed below."""
    data: Data = Data()
    train: Train = Train()
    batch: Batch = Batch()
    optim: Optim = Optim()
    precision: Precision = Precision()
    memory: Memory = Memory()
    guard: Guard = Guard()
    checkpoints: Checkpoints = Checkpoints()
    parallel: Parallel = Parallel()
    report: Report = Report()

    @property
    def task_config(self) -> TaskConfig:
        """The task's name and the arguments to create it with."""
        named = {"model": self.model.name, "dropout": self.model.dropout}
        return TaskConfig(
            self.task, self.options | {k: v for k, v in named.items() if v is not None}
        )

    def flat(self) -> dict[str, Any]:
        """Return every setting under its dotted key."""
        return flatten(self.model_dump())

    def chosen(self) -> dict[str, Any]:
        """Return the settings that were given a value, and not left at a default."""
        given = flatten(self.model_dump(exclude_unset=True))
        return {key: value for key, value in given.items() if value is not None}

    def updated(self, values: dict[str, Any]) -> "Settings":
        """Return a validated copy with these dotted keys changed."""
        return Settings.model_validate(nest(self.flat() | values))


def flatten(values: dict[Any, Any]) -> dict[str, Any]:
    """Turn {"optim": {"lr": 1}} into {"optim.lr": 1}."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and "." not in str(key):  # an option may be a mapping itself
            flat |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            flat[str(key)] = value
    return flat


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    """Undo `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.partition(".")
        if name:
            nested.setdefault(section, {})[name] = value
        else:
            nested[key] = value
    return nested


def memory_limit(settings: Settings) -> int:
    """Return `memory.limit` in bytes, capped at what this process may use."""
    return min(parse_size(settings.memory.limit or resources.memory()), resources.memory())


def read_options(settings: Settings) -> ReadOptions:
    """Return the settings that every file reader obeys."""
    return ReadOptions(
        settings.data.encoding or "utf-8", memory_limit(settings), columns=settings.data.columns
    )
