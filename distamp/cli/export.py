"""`distamp export`: a model for inference that needs neither distamp nor Horovod. It is checked before it is kept."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from distamp.cli.extras import require_extra
from distamp.cluster import native_log
from distamp.data.source import Array
from distamp.errors import DistampError
from distamp.run_directory import writing
from distamp.structure import map_leaves, named_leaves

if TYPE_CHECKING:
    import keras

    from distamp.cli.trained_model import TrainedModel

TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2}  # as shares of the largest output
ONNX_OPSET = 17
Named = dict[str, Array]
Predict = Callable[[Named], Named]


def export(
    run_dir: Path,
    out: Path,
    format: str,
    dtype: str = "fp32",
    weights: str | None = None,
    overrides: Sequence[str] = (),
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
    inputs = _by_name(trained.inputs, "inputs")
    expected = {name: x.numpy() for name, x in _serving_function(trained, model)(*inputs.values()).items()}
    if dtype == "fp16":
        model = trained.build("float16")
        with np.errstate(over="ignore"):  # the check finds it
            model.set_weights(trained.model.get_weights())

    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".partial-") as scratch:
            write = _write_onnx if format == "onnx" else _write_saved_model
            predict = write(trained, model, Path(scratch, "model"))
            count = len(next(iter(inputs.values())))
            sizes = [rows for rows in (slice(0, 1), slice(1, count)) if rows.start < count]  # batches of two sizes
            parts = [predict({name: values[rows] for name, values in inputs.items()}) for rows in sizes]
            errors = [np.abs(np.concatenate([part[name] for part in parts]) - x).max() for name, x in expected.items()]
            difference, largest = np.max(errors), max(np.abs(x).max() for x in expected.values())
            if not difference <= TOLERANCES[dtype] * largest:
                raise DistampError(
                    f"the export's outputs differ from the trained model's by {difference:.3g}, where the largest is "
                    f"{largest:.3g}, so it was not kept" + ("; the model needs --dtype fp32" if dtype == "fp16" else "")
                )
            Path(scratch, "model").replace(out)
    size = sum(path.stat().st_size for path in [out, *out.rglob("*")] if path.is_file())
    specs = _by_name(trained.input_specs, "inputs")
    takes = [
        f"{spec.dtype} of shape {('batch', *spec.shape)}" + (f" as {name}" if name != "inputs" else "")
        for name, spec in specs.items()
    ]
    print(
        f"wrote {out}: {size / 1e6:.2f} MB in {dtype}, from {trained.origin}\n"
        f"it takes {', '.join(takes)}, and gives fp32 {', '.join(expected)}\n"
        f"largest difference from the trained model: {difference:.2g}, in outputs of up to {largest:.3g}, "
        f"on {count} {trained.inputs_origin}"
    )


def _by_name(tree: Any, lone: str) -> dict[str, Any]:
    """The keys of a dict are the names. A lone array is called `lone`, and those of a tuple are numbered after it."""
    named = {re.sub(r"\W", "_", name): leaf for name, leaf in named_leaves(tree)}
    return {(name if name[:1].isalpha() else f"{lone}_{name}".rstrip("_")): leaf for name, leaf in named.items()}


def _serving_function(trained: "TrainedModel", model: "keras.Model") -> Any:
    import tensorflow as tf

    from distamp.data.augment import to_model_input

    def serve(*flat: tf.Tensor) -> dict[str, tf.Tensor]:
        inputs = tf.nest.pack_sequence_as(map_leaves(lambda _: 0, trained.input_specs), flat)
        outputs = model(to_model_input(inputs, trained.config.data.augment.normalize), training=False)
        named = _by_name(tuple(outputs) if isinstance(outputs, list) else outputs, "logits")
        return {name: tf.cast(each, tf.float32) for name, each in named.items()}

    specs = _by_name(trained.input_specs, "inputs")
    signature = [tf.TensorSpec((None, *spec.shape), tf.as_dtype(spec.dtype), name) for name, spec in specs.items()]
    return tf.function(serve, input_signature=signature, autograph=False)


def _write_saved_model(trained: "TrainedModel", model: "keras.Model", path: Path) -> Predict:
    import tensorflow as tf

    module = tf.Module()
    module.kept = [variable.value for variable in model.variables]
    module.serve = _serving_function(trained, model)
    module.class_names = tf.Variable(trained.class_names, dtype=tf.string, trainable=False)
    tf.saved_model.save(module, str(path), signatures=module.serve)
    loaded = tf.saved_model.load(str(path))

    def predict(inputs: Named) -> Named:
        outputs = loaded.signatures["serving_default"](**{name: tf.constant(x) for name, x in inputs.items()})
        return {name: x.numpy() for name, x in outputs.items()}

    return predict


def _write_onnx(trained: "TrainedModel", model: "keras.Model", path: Path) -> Predict:
    import onnx
    import onnxruntime
    import tensorflow as tf
    import tf2onnx

    serve = _serving_function(trained, model)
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
