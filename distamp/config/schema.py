"""Every key of a config, with its type, its default, and the meaning that `train.py --help` prints."""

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


def _key(default: object, meaning: str, alias: str | None = None) -> Any:
    """The default is written as a user would write it, and `...` means that there is none."""
    return Field(default=default, description=meaning, alias=alias, validate_default=True)


class Classification(Named):
    label_smoothing: BelowOne = _key(0.0, "the share of each label that is spread over all classes")
    ignore_label: int | None = _key(None, "a label that counts in no loss and no metric")
    class_weights: list[Number] | None = _key(None, "a weight in the loss for each class")


class Regression(Named):
    loss: Literal["squared", "absolute", "huber"] = _key("squared", "of the error")


Channels = Annotated[list[Finite], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)]


class Normalize(Section):
    mean: Channels = _key([0.485, 0.456, 0.406], "of each channel, from 0 to 1; by default ImageNet's")
    std: Channels = _key([0.229, 0.224, 0.225], "likewise")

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
    flip: bool = _key(False, "mirror half of the images")
    crop: Whole = _key(0, "the padding around the image that a crop of its own size may take in")
    cutout: Whole = _key(0, "the side of a square that is blanked")
    resized_crop: UpToOne = _key(0.0, "the smallest share of a file's area that a random crop keeps")
    center_crop: Annotated[UpToOne, Field(gt=0)] | None = _key(
        None, "the share of the shorter side that a central crop keeps"
    )
    mixup: Number = _key(0.0, "mixup's alpha")
    cutmix: Number = _key(0.0, "cutmix's alpha")
    normalize: Normalize | None = _key(None, "subtract a mean and divide by a deviation")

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


class Preset(Named):
    preset: Text = _key(..., "hf://owner/model, a KerasHub name, or a folder")
    freeze: bool = _key(False, "train the head alone")
    lora_rank: Count | None = _key(None, "freeze the backbone, and train LoRA adapters of this rank")
    lora_layers: Annotated[list[Text], Field(min_length=1)] | None = _key(
        None, "the layers that get adapters; by default attention's query and value"
    )
    resize: bool = _key(True, "resize images to the size that the preset was trained at")
    length: Annotated[Count, Field(ge=4)] | None = _key(None, "the most tokens in an example; by default the preset's")
    dropout: BelowOne | None = _key(None, "in a classifier's head; by default the preset's")

    @pydantic.model_validator(mode="after")
    def _needs_a_rank(self) -> Self:
        if self.lora_layers and not self.lora_rank:
            raise ValueError("needs a lora_rank for its lora_layers")
        return self


class Data(Named):
    augment: Augment = _key({}, "random changes to training images")
    _model: Named | None = None

    def pair_with(self, model: Named) -> None:
        self._model = model

    def paired_preset(self) -> Preset | None:
        """The config's model, if that is a preset. Its tokenizer is then part of reading the data."""
        return self._model if isinstance(self._model, Preset) else None


class Synthetic(Data):
    examples: Count = _key(6400, "in the training set")
    test_examples: Count = _key(640, "in the test set")
    size: Count = _key(32, "the side of an image, in pixels")
    channels: Count = _key(3, "of an image")
    classes: Annotated[Count, Field(ge=2)] = _key(10, "the number of classes")


class Npz(Data):
    path: Text = _key(..., "a file with x_train, y_train, x_test and y_test")
    classes: Count | None = _key(None, "the number of classes, if the labels do not show it")
    pixel_max: Positive | None = _key(None, "the value of white, in images that are not uint8")

    def options(self, *omit: str) -> dict[str, Any]:
        # The user's own model may scale its inputs itself, so it gets them as they are.
        is_own = isinstance(self._model, Imported) and not is_application(self._model.name)
        return super().options(*omit) | {"pixel_max": self.pixel_max or (1 if is_own else None)}


class Idx(Data):
    dataset: Literal["mnist", "fashion_mnist", "fashion_mnist_sample"] | None = _key(None, "the public data set")
    path: Text | None = _key(None, "the folder of the four files")
    mirror: Text | None = _key(None, "another address to download from")
    classes: Count | None = _key(None, "the number of classes, if the labels do not show it")

    @pydantic.model_validator(mode="after")
    def _needs_files(self) -> Self:
        if not (self.path or self.dataset):
            raise ValueError("needs a path (the folder of the four files) or a dataset")
        return self


class Cifar(Data):
    dataset: Literal["cifar10", "cifar100"] = _key("cifar10", "the public data set")
    path: Text | None = _key(None, "the archive or its folder, in place of a download")
    mirror: Text | None = _key(None, "another address to download from")


Side = Annotated[Count, Field(le=8192)]
TestShare = Annotated[BelowOne, Field(gt=0)]


class ImageFolder(Data):
    path: Text = _key(..., "a folder with a folder for each class")
    size: Side = _key(224, "the side of an image, in pixels")
    test_share: TestShare = _key(0.1, "the share that is held out, if there is no test set")
    split_seed: Whole = _key(0, "decides which examples are held out")
    train_folder: Pattern | None = _key(None, "in path, where its name does not tell")
    test_folder: Pattern | None = _key(None, "likewise")


class Tfrecord(Data):
    path: Text = _key(..., "the folder of the files")
    size: Side = _key(224, "the side of an image, in pixels")
    classes: Count | None = _key(None, "the number of classes, if the labels do not show it")
    label_offset: Whole | None = _key(None, "subtracted from each label")
    image_key: Text = _key("image/encoded", "the feature with the image file")
    label_key: Text = _key("image/class/label", "the feature with the label")
    train_files: Pattern | None = _key(None, "a pattern in path, where the names do not tell")
    test_files: Pattern | None = _key(None, "likewise")
    shuffle_block: Count = _key(1, "neighbouring records that stay together")
    parse: Text | None = _key(None, "module:function, for records with features of your own")
    outputs: Count | None = _key(None, "the model's outputs, with parse")


class TextData(Data):
    path: Text = _key(..., "a file of text or of tokens")
    context: Count = _key(256, "tokens in an example")
    test_path: Text | None = _key(None, "a file to test on")
    test_share: TestShare = _key(0.1, "the share that is held out, if there is no test set")
    vocabulary: Annotated[Count, Field(ge=2)] | None = _key(
        None, "the number of different tokens, for a file of tokens"
    )
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = _key("uint16", "of the tokens in a raw file")


class Table(Data):
    path: Text = _key(..., "a .csv, .tsv or .jsonl file")
    test_path: Text | None = _key(None, "a file to test on")
    test_share: TestShare = _key(0.1, "the share that is held out, if there is no test set")
    split_seed: Whole = _key(0, "decides which examples are held out")


class LabelledText(Table):
    input_column: Text = _key("text", "the column with the text")
    target_column: Text = _key("label", "the column with its class")


class Prompts(Table):
    input_column: Text = _key("prompt", "the column with the prompt")
    target_column: Text = _key("answer", "the column with its answer")


class ImportedData(Data, Imported):
    pass


class Cnn(Named):
    widths: Annotated[list[Count], Field(min_length=1)] = _key([32, 64], "the channels of each stage")
    depth: Count = _key(1, "convolutions in a stage")
    hidden: Whole = _key(128, "the width of the dense layer, or 0 for none")
    dropout: BelowOne = _key(0.0, "the share of units dropped")


class Mlp(Named):
    hidden: list[Count] = _key([1024, 1024], "the width of each layer")
    dropout: BelowOne = _key(0.0, "the share of units dropped")


class AlexNet(Named):
    dropout: BelowOne = _key(0.5, "the share of units dropped")


class GoogLeNet(Named):
    dropout: BelowOne = _key(0.4, "the share of units dropped")


class Gpt(Named):
    depth: Count = _key(12, "the number of blocks")
    width: Count = _key(768, "of a token's vector")
    heads: Count = _key(12, "of attention")
    dropout: BelowOne = _key(0.0, "the share of units dropped")


def is_application(model_name: str) -> bool:
    return model_name.startswith(("keras.applications:", "keras.applications."))


class Batch(Section):
    per_rank: Count = _key(64, "examples in one rank's micro-batch")
    accumulate: Count = _key(1, "micro-batches in an update")
    global_: Count | None = _key(None, "fixes the examples in an update, on any number of ranks", alias="global")
    reference: Count = _key(64, "the global batch that the rate and the steps were written for")


class Train(Section):
    duration: Length = _key("5 epochs", "in epochs, or in steps of batch.reference")
    xla: bool | None = _key(None, "compile the step with XLA; by default on GPUs")
    eager: bool = _key(False, "compile nothing, for debugging")
    ema: BelowOne | None = _key(None, "the momentum of a moving average of the weights")
    recompute: bool = _key(False, "work most activations out again in the backward pass, to save memory")
    sync_batch_norm: bool = _key(False, "normalise over all ranks' micro-batches")
    autotune: bool = _key(True, "let cuDNN and XLA time kernels to choose among them")
    deterministic: bool = _key(False, "use only ops that give the same bits each time")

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
    lr: Number = _key(0.001, "the peak learning rate at batch.reference")
    scaling: Literal["auto", "linear", "sqrt", "none"] = _key("auto", "how the rate follows the global batch")
    clip_norm: Positive | None = _key(None, "limits the global norm of the averaged gradient")
    weight_decay: Number = _key(0.0, "of all but norms and biases")
    shard: bool = _key(False, "each rank keeps and updates only its share of the optimizer's state")


class Group(Section):
    match: Text = _key(..., "a regular expression that is searched in each variable's path")
    lr_factor: Number = _key(1.0, "multiplies their rate")
    weight_decay: Number | None = _key(None, "in place of the optimizer's")

    @pydantic.field_validator("match")
    @classmethod
    def _compiles(cls, match: str) -> str:
        try:
            re.compile(match)
        except re.error as error:
            raise ValueError(f"should be a regular expression ({error})") from None
        return match


class GroupedOptimizer(Optimizer):
    groups: list[Group] = _key([], "a rate or a decay for some layers; the first match counts")


class Sgd(GroupedOptimizer):
    lr: Number = _key(0.05, "the peak learning rate at batch.reference")
    momentum: BelowOne = _key(0.9, "the share of the last update that is kept")
    nesterov: bool = _key(False, "use Nesterov's momentum")


class Lars(GroupedOptimizer):
    lr: Number = _key(1.0, "the peak learning rate at batch.reference")
    momentum: BelowOne = _key(0.9, "the share of the last update that is kept")
    trust: Positive = _key(0.001, "a layer's step relative to its norm")


class AdamW(GroupedOptimizer):
    beta_1: BelowOne = _key(0.9, "the decay of the gradient's mean")
    beta_2: BelowOne = _key(0.999, "the decay of its square's mean")
    epsilon: Positive = _key(1e-8, "added to the root of that")


class Lamb(AdamW):
    epsilon: Positive = _key(1e-6, "added to the root of that")


class ImportedOptimizer(Optimizer, Imported):
    @pydantic.model_validator(mode="after")
    def _needs_a_rule(self) -> Self:
        if self.scaling == "auto":
            raise ValueError("needs scaling: linear, sqrt or none, since auto knows only the built-ins")
        return self


class Schedule(Named):
    warmup: Point = _key("5%", "in epochs, steps or % of the run")


class Cosine(Schedule):
    end: UpToOne = _key(0.0, "the last rate, as a share of the peak")


class Polynomial(Cosine):
    power: Positive = _key(2.0, "of the decay")


class Step(Schedule):
    milestones: list[Point] = _key(["50%", "75%"], "where the rate drops")
    factor: UpToOne = _key(0.1, "multiplies the rate at each")


class InverseTime(Schedule):
    half_life: Point = _key("25%", "the time in which the rate halves")

    @pydantic.model_validator(mode="after")
    def _needs_time(self) -> Self:
        if not self.half_life.amount:
            raise ValueError("needs a half_life above zero")
        return self


class ImportedSchedule(Schedule, Imported):
    pass


class Precision(Section):
    mode: Literal["auto", "fp32", "fp16", "bf16"] = _key("auto", "the type to compute in")
    loss_scale: Literal["dynamic"] | Annotated[Positive, Field(le=1e38)] = _key(
        "dynamic", "dynamic or a number, wherever fp16 is used"
    )
    wire: Literal["auto", "fp16", "fp32"] = _key("auto", "the type that gradients travel in")
    method: Literal["policy", "rewrite"] = _key("policy", "a Keras policy, or TensorFlow's graph rewrite")
    tf32: bool = _key(True, "let GPUs round fp32 to TF32 in matrix products")
    report: bool = _key(False, "list the type of each kind of op")


class Metric(Imported):
    head: str | int | None = _key(None, "the output to score, if there are several")

    @pydantic.field_validator("name")
    @classmethod
    def _is_a_path(cls, name: str) -> str:
        if not IMPORT_PATH.fullmatch(name):
            raise ValueError('should be an import path, such as "keras.metrics:AUC"')
        return name


class Eval(Section):
    every: Interval = _key("1 epochs", "in steps, epochs, seconds, minutes or hours")
    metrics: dict[str, Metric] = _key({}, "Keras metrics, each under a name of your own")
    best: Text | None = _key(None, 'the score that picks best.npz, such as "max auc"')
    patience: Count | None = _key(None, "evaluations without gain after which the run finishes")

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
    every: Interval = _key("50 steps", "in steps, epochs, seconds, minutes or hours")


class Checkpoint(Section):
    every: Interval = _key("10 minutes", "in steps, epochs, seconds, minutes or hours")
    keep: Count = _key(3, "the last ones kept, beside the best")


class Cluster(Section):
    timeout: Time = _key("10 minutes", "without progress, after which the job counts as hung")
    time_limit: Time | None = _key(None, "save and stop within this time")


class Profiler(Named):
    after: Whole = _key(10, "steps before the trace begins")
    steps: Count = _key(5, "in the trace")


class Mlflow(Named):
    uri: Text | None = _key(None, "the tracking store; by default MLflow's own choice")
    experiment: Text | None = _key(None, "by default MLFLOW_EXPERIMENT_NAME, or distamp")


class Wandb(Named):
    project: Text | None = _key(None, "by default WANDB_PROJECT, or distamp")
    entity: Text | None = _key(None, "the team or user")
    mode: Literal["online", "offline"] | None = _key(None, "by default WANDB_MODE, or online")


class InitFrom(Section):
    path: Text = _key(..., "a run directory, a checkpoint or a .weights.h5")
    head: Literal["kept", "new"] = _key("kept", "new leaves out the last layer")


def _path_or_section(value: object) -> object:
    """Chosen here, so that an error speaks of the one form that the user meant."""
    if isinstance(value, dict):
        return InitFrom.model_validate(value)
    return pydantic.TypeAdapter(Text | None).validate_python(value)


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
            "labelled_text": LabelledText,
            "prompts": Prompts,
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
            "keras_hub": Preset,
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
HOOKS = Choice({"gradient_range": Named, "profiler": Profiler, "mlflow": Mlflow, "wandb": Wandb}, has_default=False)


class Config(Section):
    """A fork adds keys of its own in a subclass."""

    run_dir: Text | None = _key(None, "resumed if it holds a checkpoint; by default a new one in runs/")
    init_from: Annotated[str | InitFrom | None, BeforeValidator(_path_or_section)] = _key(
        None, "the weights that a new run starts from: a path, or these keys"
    )
    seed: Whole = _key(0, "of the first weights, the order of the data, and all random draws")
    task: Annotated[SerializeAsAny[Named], BeforeValidator(CHOICES["task"])] = _key({}, "the loss and the metrics")
    data: Annotated[SerializeAsAny[Data], BeforeValidator(CHOICES["data"])] = _key({}, "the examples")
    model: Annotated[SerializeAsAny[Named], BeforeValidator(CHOICES["model"])] = _key({}, "the network")
    batch: Batch = _key({}, "the examples in an update")
    train: Train = _key({}, "how long and how the step runs")
    optimizer: Annotated[SerializeAsAny[Optimizer], BeforeValidator(CHOICES["optimizer"])] = _key({}, "the update rule")
    schedule: Annotated[SerializeAsAny[Schedule], BeforeValidator(CHOICES["schedule"])] = _key(
        {}, "the learning rate over time"
    )
    precision: Precision = _key({}, "half precision")
    eval: Eval = _key({}, "evaluation on the test set")
    checkpoint: Checkpoint = _key({}, "saving")
    log: Log = _key({}, "lines of progress")
    cluster: Cluster = _key({}, "limits of time")
    hooks: list[Annotated[SerializeAsAny[Named], BeforeValidator(HOOKS)]] = _key(
        [], "a list of things that watch the run"
    )

    def as_values(self) -> dict[str, Any]:
        """As a file would have it."""
        return self.model_dump(mode="json", by_alias=True)

    @pydantic.field_validator("model")
    @classmethod
    def _normalized_once(cls, model: Named, known: pydantic.ValidationInfo) -> Named:
        scales_itself = is_application(model.name) or isinstance(model, Preset)
        if scales_itself and "data" in known.data and known.data["data"].augment.normalize:
            raise ValueError("scales its inputs as its weights expect; set data.augment.normalize=false")
        return model

    @pydantic.model_validator(mode="after")
    def _pair_the_data_with_the_model(self) -> Self:
        self.data.pair_with(self.model)
        return self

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
