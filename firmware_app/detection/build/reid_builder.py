"""Builds the person re-identification model."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from firmware_app.detection.build.download import DownloadError, RemoteFile, download_file
from firmware_app.detection.build.osnet_graph import convert_osnet
from firmware_app.detection.build.torch_checkpoint import read_state_dict
from firmware_app.detection.embedder import EMBEDDING_SIZE, INPUT_SHAPE, PersonEmbedder
from firmware_app.detection.store import EMBEDDER_FILE, EMBEDDER_MODEL, get_model_directory
from firmware_app.errors import FollowcamError
from firmware_app.files import PACKAGE_DATA_DIRECTORY, save_file

EXPORT_FILE = "osnet_x0_25_msmt17.onnx"
_MAX_SOURCE_MB = 64
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)
# Smaller weights produce denormal activations, which make inference several times slower.
_MIN_WEIGHT = 1e-8


def prepare_model(model: onnx.ModelProto) -> bytes:
    """Serialize `model`, whose input is normalized RGB in NCHW, for one uint8 BGR image."""
    graph = model.graph
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor).copy()
            values[np.abs(values) < _MIN_WEIGHT] = 0
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    constants = {
        "pixels.order": np.array([2, 1, 0]),
        "pixels.mean": 255 * _IMAGENET_MEAN,
        "pixels.scale": 1 / (255 * _IMAGENET_STD),
    }
    nodes = [
        helper.make_node("Transpose", ["pixels"], ["pixels.bgr"], perm=[0, 3, 1, 2]),
        helper.make_node("Gather", ["pixels.bgr", "pixels.order"], ["pixels.rgb"], axis=1),
        helper.make_node("Cast", ["pixels.rgb"], ["pixels.float"], to=TensorProto.FLOAT),
        helper.make_node("Sub", ["pixels.float", "pixels.mean"], ["pixels.centred"]),
        helper.make_node("Mul", ["pixels.centred", "pixels.scale"], [graph.input[0].name]),
    ]
    prepared = helper.make_graph(
        [*nodes, *graph.node],
        "osnet",
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, [1, *INPUT_SHAPE])],
        [
            helper.make_tensor_value_info(
                graph.output[0].name, TensorProto.FLOAT, [1, EMBEDDING_SIZE]
            )
        ],
        [*graph.initializer, *(numpy_helper.from_array(v, k) for k, v in constants.items())],
    )
    graph.CopyFrom(prepared)
    return bytes(model.SerializeToString())


def read_checkpoint_source() -> RemoteFile:
    entries = json.loads((PACKAGE_DATA_DIRECTORY / "models/sources.json").read_bytes())
    return RemoteFile(**entries[EMBEDDER_MODEL]["checkpoint"])


def _convert_file(path: Path) -> bytes:
    """Convert the checkpoint or the ONNX export at `path`, and check that the result runs."""
    is_export = path.name == EXPORT_FILE
    if not is_export and not read_checkpoint_source().matches(path):
        raise FollowcamError(f"{path} has the wrong size or SHA-256 checksum")
    if path.stat().st_size > _MAX_SOURCE_MB << 20:
        raise FollowcamError(f"{path} is over the limit of {_MAX_SOURCE_MB} MB")
    content = path.read_bytes()
    try:
        content = prepare_model(
            onnx.load_from_string(content) if is_export else convert_osnet(read_state_dict(content))
        )
        PersonEmbedder(content)
    except Exception as error:  # pickle, protobuf and the runtime raise unrelated exception types
        raise FollowcamError(f"{path} does not run as OSNet ({error})") from None
    return content


def _can_load_model(path: Path) -> bool:
    try:
        PersonEmbedder(path)
    except Exception:  # onnxruntime's exception types have no common base class
        return False
    return True


def build_embedder(
    source_directory: Path | None, mirror: str | None = None, output_directory: Path | None = None
) -> str:
    """Build the model from `source_directory`, or else a download, and return a status line.

    Only a file in `source_directory` replaces a working model, since embeddings from different
    weights are not comparable. `output_directory` defaults to the one in the user's store.
    """
    output_directory = output_directory or get_model_directory(EMBEDDER_MODEL)
    output_path = output_directory / EMBEDDER_FILE
    checkpoint = read_checkpoint_source()
    names = checkpoint.name, EXPORT_FILE
    paths = [source_directory / name for name in names] if source_directory else []
    source_path = next((path for path in paths if path.is_file()), None)
    if source_path is None:
        if _can_load_model(output_path):
            return f"Kept the re-identification model in {output_directory}."
        if source_directory:
            raise FollowcamError(f"{source_directory} contains neither {' nor '.join(names)}")
        download_file(checkpoint, output_directory, mirror)
        source_path = output_directory / checkpoint.name
    save_file(output_path, _convert_file(source_path))
    return f"Built the re-identification model in {output_directory}."


def try_build_embedder(
    source_directory: Path | None,
    mirror: str | None = None,
    output_directory: Path | None = None,
    command: str = f"followcam model build --name {EMBEDDER_MODEL}",
) -> str:
    """Call `build_embedder`. On failure, return a line with the cause and a retry `command`."""
    try:
        return build_embedder(source_directory, mirror, output_directory)
    except (FollowcamError, OSError) as error:
        reason = error.reason if isinstance(error, DownloadError) else str(error)
        return (
            f"The re-identification model was not built: {' '.join(reason.split())}. Without one, "
            f"people will be matched cautiously, by colour only. To add it, run `{command}` with "
            "a network connection, or with `--from DIR`."
        )
