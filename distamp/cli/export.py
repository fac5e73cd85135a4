"""`distamp export`: a model for inference that needs neither distamp nor Horovod. It is checked before it is kept."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from distamp.cluster import native_log
from distamp.data.source import Array, Spec
from distamp.errors import DistampError
from distamp.extras import require_extra
from distamp.run_directory import writing
from distamp.structure import map_leaves, named_leaves

if TYPE_CHECKING:
    import keras

    from distamp.cli.trained_model import TrainedModel

TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2}  # as shares of the largest output
RESIZED_TOLERANCE = 5e-2
ONNX_OPSET = 17
EXAMPLES = 16
Named = dict[str, Array]
Predict = Callable[[Named], Named]


def export(
    run_dir: Path,
    out: Path,
    format: str,
    dtype: str = "fp32",
    weights: str | None = None,
    overrides: Sequence[str] = (),
    always_crop: bool = False,
) -> None:
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise DistampError(f"{out} exists already; remove it, or name another")
    if format == "onnx":
        require_extra("onnx", "onnx", "onnxruntime", "tf2onnx")
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # a run may be using the GPUs, and TF32 would blur the check
    native_log.import_tensorflow()
    with native_log.captured():  # without a GPU, TensorFlow logs an error that is none
        import tensorflow as tf

        tf.config.list_physical_devices()
    from distamp.cli.trained_model import TrainedModel

    trained = TrainedModel(run_dir, weights, overrides)
    model = trained.model
    trials, trials_origin = _trial_batches(trained)
    serve = _serving_function(trained, model, always_crop)
    expected = [{name: x.numpy() for name, x in serve(*inputs.values()).items()} for inputs in trials]
    if dtype == "fp16":
        model = trained.build("float16")
        with np.errstate(over="ignore"):  # the check finds it
            model.set_weights(trained.model.get_weights())

    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".partial-") as scratch:
            write = _write_onnx if format == "onnx" else _write_saved_model
            predict = write(trained, model, _serving_function(trained, model, always_crop), Path(scratch, "model"))
            pairs = [
                (got[n], x) for got, due in zip(map(predict, trials), expected, strict=True) for n, x in due.items()
            ]
            difference, largest = (
                np.max([np.abs(a - b).max() for a, b in pairs]),
                max(np.abs(b).max() for _, b in pairs),
            )
            # Runtimes round a few resized pixels differently, so the last batch, of another size, gets more room.
            resized = len(expected[-1]) if _takes_any_size(trained) else 0
            allowed = [TOLERANCES[dtype]] * (len(pairs) - resized) + [RESIZED_TOLERANCE] * resized
            if not all(np.abs(a - b).max() <= share * largest for (a, b), share in zip(pairs, allowed, strict=True)):
                raise DistampError(
                    f"the export's outputs differ from the trained model's by {difference:.3g}, where the largest is "
                    f"{largest:.3g}, so it was not kept" + ("; the model needs --dtype fp32" if dtype == "fp16" else "")
                )
            Path(scratch, "model").replace(out)
    size = sum(path.stat().st_size for path in [out, *out.rglob("*")] if path.is_file())
    specs = _served_specs(trained)
    takes = [
        f"{spec.dtype} of shape {('batch', *spec.shape)}" + (f" as {name}" if name != "inputs" else "")
        for name, spec in specs.items()
    ]
    print(
        f"wrote {out}: {size / 1e6:.2f} MB in {dtype}, from {trained.origin}\n"
        f"it takes {', '.join(takes)}, and gives fp32 {', '.join(expected[0])}\n"
        f"largest difference from the trained model: {difference:.2g}, in outputs of up to {largest:.3g}, "
        f"on {trials_origin}"
    )


def _trial_batches(trained: "TrainedModel") -> tuple[list[Named], str]:
    """Of different sizes, and where they are from."""
    from distamp.data.one_by_one import input_reader, stacked

    random = np.random.RandomState(0)

    def made_up(spec: Spec) -> Array:
        highest = 256 if spec.dtype == np.uint8 else 1 if spec.dtype.kind == "f" else 2
        return random.uniform(0, highest, [size or 16 for size in spec.shape]).astype(spec.dtype)

    try:
        read = input_reader(trained.data.test, trained.config.data.augment)
        examples, origin = [read(index) for index in range(min(EXAMPLES, len(trained.data.test)))], "test examples"
    except DistampError as error:
        examples = [map_leaves(made_up, trained.input_specs) for _ in range(EXAMPLES)]
        origin = f"random inputs, since the data is not here ({error})"
    batches = [stacked(some) for some in (examples[:1], examples[1:]) if some]
    if _takes_any_size(trained):
        batches.append(batches[0].repeat(3, axis=1).repeat(5, axis=2)[:, 1:])
    return [_by_name(batch, "inputs") for batch in batches], f"{len(examples)} {origin}"


def _takes_any_size(trained: "TrainedModel") -> bool:
    """An image model does, unless it has an output for each pixel, which would not fit the image that was given."""
    import keras

    if not (trained.image_side and len(trained.input_specs.shape) == 3):
        return False
    outputs = trained.model(keras.KerasTensor((None, *trained.input_specs.shape)))
    return all(len(each.shape) <= 2 for each in keras.tree.flatten(outputs))


def _served_specs(trained: "TrainedModel") -> dict[str, Spec]:
    specs = trained.input_specs
    return _by_name(Spec((None, None, specs.shape[2]), specs.dtype) if _takes_any_size(trained) else specs, "inputs")


def _by_name(tree: Any, lone: str) -> dict[str, Any]:
    """The keys of a dict are the names. A lone array is called `lone`, and those of a tuple are numbered after it."""
    named = {re.sub(r"\W", "_", name): leaf for name, leaf in named_leaves(tree)}
    return {(name if name[:1].isalpha() else f"{lone}_{name}".rstrip("_")): leaf for name, leaf in named.items()}


def _serving_function(trained: "TrainedModel", model: "keras.Model", always_crop: bool) -> Any:
    import tensorflow as tf

    from distamp.data.augment import to_model_input
    from distamp.data.decoding import cropped_as_for_evaluation

    augment, side = trained.config.data.augment, trained.image_side if _takes_any_size(trained) else None

    def serve(*flat: tf.Tensor) -> dict[str, tf.Tensor]:
        inputs = tf.nest.pack_sequence_as(map_leaves(lambda _: 0, trained.input_specs), flat)
        if side:
            inputs = cropped_as_for_evaluation(inputs, side, augment, always=always_crop)
        outputs = model(to_model_input(inputs, augment.normalize), training=False)
        named = _by_name(tuple(outputs) if isinstance(outputs, list) else outputs, "logits")
        return {name: tf.cast(each, tf.float32) for name, each in named.items()}

    specs = _served_specs(trained)
    signature = [tf.TensorSpec((None, *spec.shape), tf.as_dtype(spec.dtype), name) for name, spec in specs.items()]
    return tf.function(serve, input_signature=signature, autograph=False)


def _write_saved_model(trained: "TrainedModel", model: "keras.Model", serve: Any, path: Path) -> Predict:
    import tensorflow as tf

    module = tf.Module()
    module.kept = [variable.value for variable in model.variables]
    module.serve = serve
    module.class_names = tf.Variable(trained.class_names, dtype=tf.string, trainable=False)
    tf.saved_model.save(module, str(path), signatures=module.serve)
    loaded = tf.saved_model.load(str(path))

    def predict(inputs: Named) -> Named:
        outputs = loaded.signatures["serving_default"](**{name: tf.constant(x) for name, x in inputs.items()})
        return {name: x.numpy() for name, x in outputs.items()}

    return predict


def _write_onnx(trained: "TrainedModel", model: "keras.Model", serve: Any, path: Path) -> Predict:
    import onnx
    import onnxruntime
    import tensorflow as tf
    import tf2onnx

    tf.config.run_functions_eagerly(True)  # so that the trace takes in those that Keras would hand to XLA
    try:
        serve.get_concrete_function()
    finally:
        tf.config.run_functions_eagerly(False)
    converted, _ = tf2onnx.convert.from_function(serve, serve.input_signature, opset=ONNX_OPSET)
    onnx.helper.set_model_props(converted, {"class_names": json.dumps(trained.class_names)})
    path.write_bytes(converted.SerializeToString())
    onnxruntime.set_default_logger_severity(3)  # errors
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # its own have no narrower base
        raise DistampError(f"ONNX cannot express this model; use --format savedmodel: {error!s:.400}") from None
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))
