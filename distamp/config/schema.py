"""Every key of a config, with its type and default. docs/config.md describes them."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, SerializeAsAny

from distamp.config.fields import (
    IMPORT_PATH,
    BelowOne,
    Choice,
    Count,
    Finite,
    Imported,
    Interval,
    Length,
    Named,
    Number,
    Pattern,
    Point,
    Positive,
    Section,
    Text,
    Time,
    UpToOne,
    Whole,
)


def _default(value: object) -> Any:
    """A default written as a user would write it."""
    return Field(default=value, validate_default=True)


class Classification(Named):
    label_smoothing: BelowOne = 0.0
    ignore_label: int | None = None
    class_weights: list[Number] | None = None


class Regression(Named):
    loss: Literal["squared", "absolute", "huber"] = "squared"


Channels = Annotated[list[Finite], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)]


class Normalize(Section):
    mean: Channels = [0.485, 0.456, 0.406]  # ImageNet's
    std: Channels = [0.229, 0.224, 0.225]

    @pydantic.field_validator("std")
    @classmethod
    def _divides(cls, values: list[float]) -> list[float]:
        if min(values) <= 0:
            raise ValueError("should be above zero")
        return values


_USUAL = {
    "crop": 4,
    "cutout": 8,
    "resized_crop": 0.08,
    "center_crop": 0.875,
    "mixup": 0.2,
    "cutmix": 1,
    "normalize": {},
}


class Augment(Section):
    flip: bool = False
    crop: Whole = 0  # the padding around the image that a crop of its own size may take in
    cutout: Whole = 0  # the square's side
    resized_crop: UpToOne = 0.0  # the smallest share of the area
    center_crop: Annotated[UpToOne, Field(gt=0)] | None = None  # of the shorter side
    mixup: Number = 0.0  # alpha
    cutmix: Number = 0.0
    normalize: Normalize | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_names(cls, values: Any) -> Any:
        """A name alone, or `true`, stands for the usual value, and `false` for none."""
        if isinstance(values, list):
            values = {str(name): True for name in values}
        if not isinstance(values, dict):
            return values or {}
        kept = {key: value for key, value in values.items() if value is not False or key not in _USUAL}
        return {key: _USUAL.get(key, True) if value is True else value for key, value in kept.items()}


class Data(Named):
    augment: Augment = _default({})


class Synthetic(Data):
    examples: Count = 6400
    test_examples: Count = 640
    size: Count = 32
    channels: Count = 3
    classes: Annotated[Count, Field(ge=2)] = 10


class Npz(Data):
    path: Text
    classes: Count | None = None
    pixel_max: Positive | None = None  # the value of white, in images that are not uint8


class Idx(Data):
    dataset: Literal["mnist", "fashion_mnist", "fashion_mnist_sample"] | None = None
    path: Text | None = None
    mirror: Text | None = None
    classes: Count | None = None

    @pydantic.model_validator(mode="after")
    def _needs_files(self) -> Self:
        if not (self.path or self.dataset):
            raise ValueError("needs a path (the folder of the four files) or a dataset")
        return self


class Cifar(Data):
    dataset: Literal["cifar10", "cifar100"] = "cifar10"
    path: Text | None = None
    mirror: Text | None = None


Side = Annotated[Count, Field(le=8192)]
TestShare = Annotated[BelowOne, Field(gt=0)]


class ImageFolder(Data):
    path: Text
    size: Side = 224
    test_share: TestShare = 0.1
    split_seed: Whole = 0
    train_folder: Pattern | None = None
    test_folder: Pattern | None = None


class Tfrecord(Data):
    path: Text
    size: Side = 224
    classes: Count | None = None
    label_offset: Whole | None = None
    image_key: Text = "image/encoded"
    label_key: Text = "image/class/label"
    train_files: Pattern | None = None
    test_files: Pattern | None = None
    shuffle_block: Count = 1
    parse: Text | None = None  # module:function, for records with features of the user's own
    outputs: Count | None = None


class TextData(Data):
    path: Text
    context: Count = 256
    test_path: Text | None = None
    test_share: TestShare = 0.1
    vocabulary: Annotated[Count, Field(ge=2)] | None = None
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "uint16"


class ImportedData(Data, Imported):
    pass


class Cnn(Named):
    widths: Annotated[list[Count], Field(min_length=1)] = [32, 64]
    depth: Count = 1
    hidden: Whole = 128
    dropout: BelowOne = 0.0


class Mlp(Named):
    hidden: list[Count] = [1024, 1024]
    dropout: BelowOne = 0.0


class AlexNet(Named):
    dropout: BelowOne = 0.5


class GoogLeNet(Named):
    dropout: BelowOne = 0.4


class Gpt(Named):
    depth: Count = 12
    width: Count = 768
    heads: Count = 12
    dropout: BelowOne = 0.0


def is_application(model_name: str) -> bool:
    return model_name.startswith(("keras.applications:", "keras.applications."))


class Batch(Section):
    per_rank: Count = 64
    accumulate: Count = 1
    global_: Count | None = Field(default=None, alias="global")
    reference: Count = 64


class Train(Section):
    duration: Length = _default("5 epochs")
    xla: bool | None = None  # None: on GPUs
    eager: bool = False
    ema: BelowOne | None = None
    sync_batch_norm: bool = False
    autotune: bool = True
    deterministic: bool = False

    @pydantic.field_validator("xla", mode="before")
    @classmethod
    def _auto(cls, value: object) -> object:
        return None if value == "auto" else value

    @pydantic.model_validator(mode="after")
    def _one_way_to_run(self) -> Self:
        if self.xla and self.eager:
            raise ValueError("cannot have both xla and eager")
        return self


class Optimizer(Named):
    lr: Number = 0.001
    scaling: Literal["auto", "linear", "sqrt", "none"] = "auto"
    clip_norm: Positive | None = None
    weight_decay: Number = 0.0


class Sgd(Optimizer):
    lr: Number = 0.05
    momentum: BelowOne = 0.9
    nesterov: bool = False


class Lars(Optimizer):
    lr: Number = 1.0
    momentum: BelowOne = 0.9
    trust: Positive = 0.001


class AdamW(Optimizer):
    beta_1: BelowOne = 0.9
    beta_2: BelowOne = 0.999
    epsilon: Positive = 1e-8


class Lamb(AdamW):
    epsilon: Positive = 1e-6


class ImportedOptimizer(Optimizer, Imported):
    @pydantic.model_validator(mode="after")
    def _needs_a_rule(self) -> Self:
        if self.scaling == "auto":
            raise ValueError("needs scaling: linear, sqrt or none, since auto knows only the built-ins")
        return self


class Schedule(Named):
    warmup: Point = _default("5%")


class Cosine(Schedule):
    end: UpToOne = 0.0


class Polynomial(Cosine):
    power: Positive = 2.0


class Step(Schedule):
    milestones: list[Point] = _default(["50%", "75%"])
    factor: UpToOne = 0.1


class InverseTime(Schedule):
    half_life: Point = _default("25%")

    @pydantic.model_validator(mode="after")
    def _needs_time(self) -> Self:
        if not self.half_life.amount:
            raise ValueError("needs a half_life above zero")
        return self


class ImportedSchedule(Schedule, Imported):
    pass


class Precision(Section):
    mode: Literal["auto", "fp32", "fp16", "bf16"] = "auto"
    loss_scale: Literal["dynamic"] | Annotated[Positive, Field(le=1e38)] = "dynamic"
    wire: Literal["auto", "fp16", "fp32"] = "auto"
    method: Literal["policy", "rewrite"] = "policy"
    tf32: bool = True
    report: bool = False


class Metric(Imported):
    head: str | int | None = None  # of a model with several outputs

    @pydantic.field_validator("name")
    @classmethod
    def _is_a_path(cls, name: str) -> str:
        if not IMPORT_PATH.fullmatch(name):
            raise ValueError('should be an import path, such as "keras.metrics:AUC"')
        return name


class Eval(Section):
    every: Interval = _default("1 epochs")
    metrics: dict[str, Metric] = {}
    best: Text | None = None
    patience: Count | None = None

    @pydantic.field_validator("metrics")
    @classmethod
    def _leaves_our_names(cls, metrics: dict[str, Metric]) -> dict[str, Metric]:
        if taken := metrics.keys() & {"loss", "examples"}:
            raise ValueError(f"cannot have one named {min(taken)}; choose another name")
        return metrics

    @pydantic.field_validator("best")
    @classmethod
    def _has_a_direction(cls, best: str | None) -> str | None:
        if best and not re.fullmatch(r"(max|min) \S+", best):
            raise ValueError('should be max or min and the name of a score, such as "max auc"')
        return best


class Log(Section):
    every: Interval = _default("50 steps")


class Checkpoint(Section):
    every: Interval = _default("10 minutes")
    keep: Count = 3


class Cluster(Section):
    timeout: Time = _default("10 minutes")
    time_limit: Time | None = None


class Profiler(Named):
    after: Whole = 10
    steps: Count = 5


CHOICES = {
    "task": Choice({"classification": Classification, "language_model": Classification, "regression": Regression}),
    "data": Choice(
        {
            "npz": Npz,
            "idx": Idx,
            "cifar": Cifar,
            "image_folder": ImageFolder,
            "tfrecord": Tfrecord,
            "text": TextData,
            "synthetic": Synthetic,
        },
        ImportedData,
    ),
    "model": Choice(
        {
            "cnn": Cnn,
            "mlp": Mlp,
            "resnet20": Named,
            "resnet50": Named,
            "alexnet": AlexNet,
            "googlenet": GoogLeNet,
            "gpt": Gpt,
        }
    ),
    "optimizer": Choice({"sgd": Sgd, "adamw": AdamW, "lars": Lars, "lamb": Lamb}, ImportedOptimizer),
    "schedule": Choice(
        {
            "cosine": Cosine,
            "constant": Schedule,
            "step": Step,
            "polynomial": Polynomial,
            "inverse_time": InverseTime,
        },
        ImportedSchedule,
    ),
}
HOOKS = Choice({"gradient_range": Named, "profiler": Profiler}, has_default=False)


class Config(Section):
    """A fork adds keys of its own in a subclass."""

    run_dir: Text | None = None
    init_from: Text | None = None
    seed: Whole = 0
    task: Annotated[SerializeAsAny[Named], BeforeValidator(CHOICES["task"])] = _default({})
    data: Annotated[SerializeAsAny[Data], BeforeValidator(CHOICES["data"])] = _default({})
    model: Annotated[SerializeAsAny[Named], BeforeValidator(CHOICES["model"])] = _default({})
    batch: Batch = _default({})
    train: Train = _default({})
    optimizer: Annotated[SerializeAsAny[Optimizer], BeforeValidator(CHOICES["optimizer"])] = _default({})
    schedule: Annotated[SerializeAsAny[Schedule], BeforeValidator(CHOICES["schedule"])] = _default({})
    precision: Precision = _default({})
    eval: Eval = _default({})
    checkpoint: Checkpoint = _default({})
    log: Log = _default({})
    cluster: Cluster = _default({})
    hooks: list[Annotated[SerializeAsAny[Named], BeforeValidator(HOOKS)]] = []

    def as_values(self) -> dict[str, Any]:
        """As a file would have it."""
        return self.model_dump(mode="json", by_alias=True)

    @pydantic.field_validator("model")
    @classmethod
    def _normalized_once(cls, model: Named, known: pydantic.ValidationInfo) -> Named:
        if is_application(model.name) and "data" in known.data and known.data["data"].augment.normalize:
            raise ValueError("scales its inputs as its weights expect; set data.augment.normalize=false")
        return model

    @pydantic.field_validator("precision")
    @classmethod
    def _has_a_graph_to_rewrite(cls, precision: Precision, known: pydantic.ValidationInfo) -> Precision:
        train = known.data.get("train")
        if precision.method == "rewrite" and train and (train.xla or train.eager):
            cause = "compiled by XLA" if train.xla else "eager"
            raise ValueError(
                f"has method: rewrite, which converts nothing in a step that is {cause}; use method: policy"
            )
        return precision
