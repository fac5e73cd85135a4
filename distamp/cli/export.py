"""`distamp export`: a model for inference that needs neither distamp nor Horovod. It is checked before it is kept."""

import json
import os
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

if TYPE_CHECKING:
    import keras

    from distamp.cli.trained_model import TrainedModel

TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2}  # as shares of the largest output
ONNX_OPSET = 17
Predict = Callable[[Array], Array]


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
    expected = _serving_function(trained, model)(trained.inputs)["logits"].numpy()
    if dtype == "fp16":
        model = trained.build("float16")
        with np.errstate(over="ignore"):  # the check finds it
            model.set_weights(trained.model.get_weights())

    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".partial-") as scratch:
            write = _write_onnx if format == "onnx" else _write_saved_model
            predict = write(trained, model, Path(scratch, "model"))
            found = np.concatenate([predict(part) for part in np.split(trained.inputs, [1]) if len(part)])  # two sizes
            difference, largest = np.abs(found - expected).max(), np.abs(expected).max()
            if not difference <= TOLERANCES[dtype] * largest:
                raise DistampError(
                    f"the export's outputs differ from the trained model's by {difference:.3g}, where the largest is "
                    f"{largest:.3g}, so it was not kept" + "; the model needs --dtype fp32" * (dtype == "fp16")
                )
            Path(scratch, "model").replace(out)
    size = sum(path.stat().st_size for path in [out, *out.rglob("*")] if path.is_file())
    print(
        f"wrote {out}: {size / 1e6:.2f} MB in {dtype}, from {trained.origin}\n"
        f"it takes {trained.inputs.dtype} of shape {('batch', *trained.inputs.shape[1:])}, and gives fp32 logits\n"
        f"largest difference from the trained model: {difference:.2g}, in outputs of up to {largest:.3g}, "
        f"on {len(found)} {trained.inputs_origin}"
    )


def _serving_function(trained: "TrainedModel", model: "keras.Model") -> Any:
    import tensorflow as tf

    from distamp.data.augment import to_model_input

    def serve(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = model(to_model_input(inputs, trained.config.data.augment.normalize), training=False)
        return {"logits": tf.cast(outputs, tf.float32)}

    signature = [tf.TensorSpec((None, *trained.inputs.shape[1:]), trained.inputs.dtype, "inputs")]
    return tf.function(serve, input_signature=signature, autograph=False)


def _write_saved_model(trained: "TrainedModel", model: "keras.Model", path: Path) -> Predict:
    import tensorflow as tf

    module = tf.Module()
    module.kept = [variable.value for variable in model.variables]
    module.serve = _serving_function(trained, model)
    module.class_names = tf.Variable(trained.facts["class_names"], dtype=tf.string, trainable=False)
    tf.saved_model.save(module, str(path), signatures=module.serve)
    loaded = tf.saved_model.load(str(path))
    return lambda inputs: loaded.signatures["serving_default"](inputs=tf.constant(inputs))["logits"].numpy()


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
    onnx.helper.set_model_props(converted, {"class_names": json.dumps(trained.facts["class_names"])})
    path.write_bytes(converted.SerializeToString())
    onnxruntime.set_default_logger_severity(3)  # errors
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # its own have no narrower base
        raise DistampError(f"ONNX cannot express this model; use --format savedmodel: {error!s:.400}") from None
    return lambda inputs: session.run(None, {"inputs": inputs})[0]
