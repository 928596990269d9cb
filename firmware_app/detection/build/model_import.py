"""`followcam model add`: infers an exported ONNX detector's output layout, and stores it."""

import ast
import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from firmware_app.detection.build.darknet import read_names
from firmware_app.detection.exported import Layout, build_yolox_grid
from firmware_app.detection.runtimes import load_onnx
from firmware_app.detection.store import ModelCard, save_model
from firmware_app.errors import FollowcamError
from firmware_app.geometry import Floats

_MAX_BYTES = 1 << 30
_DEFAULT_SIDE_PX = 640  # for a dynamic export with no imgsz
_MAX_NMS_ROWS = 1000  # in the output of an export that includes NMS
_EXPORT_HINT = "Give a detector exported to one ONNX file by Ultralytics or YOLOX, in float32."


def _infer_layout(output: Floats, input_px: tuple[int, int], class_count: int) -> Layout | None:
    """Infer the layout from the shape and values of `output`, the result for a black image."""
    cell_count = len(build_yolox_grid(input_px))
    rows, columns = output.shape
    if rows == 4 + class_count and columns > rows:
        return "ultralytics"
    if (rows, columns) == (cell_count, 5 + class_count):
        return "yolox-decoded" if output[:, 0].max() > input_px[0] / 2 else "yolox"
    if columns == 5 + class_count and rows >= 3 * cell_count:
        return "ultralytics-5"
    if columns != 6 or rows > _MAX_NMS_ROWS or (output[:, 5] % 1).any():  # not class indices
        return None
    # RT-DETR gives normalized boxes for any image. An export with NMS gives pixels, or zeros.
    return "ultralytics-rtdetr" if 0 < output[:, :4].max(initial=0) <= 1 else "ultralytics-nms"


def _read_metadata(model: onnx.ModelProto, key: str) -> Any:
    return ast.literal_eval({each.key: each.value for each in model.metadata_props}[key])


def _get_input_size(model: onnx.ModelProto) -> tuple[int, int]:
    """Return the input width and height. A dynamic axis uses the metadata's `imgsz`."""
    height_px = width_px = _DEFAULT_SIDE_PX
    with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError):
        height_px, width_px = map(int, np.broadcast_to(_read_metadata(model, "imgsz"), 2))
    sides = [each.dim_value for each in model.graph.input[0].type.tensor_type.shape.dim]
    return sides[3] or width_px, sides[2] or height_px


def _read_labels(model: onnx.ModelProto, names_path: Path | None) -> list[str]:
    if names_path:
        return read_names(names_path)
    try:
        label_by_index = _read_metadata(model, "names")
        return [str(label_by_index[index]) for index in range(len(label_by_index))]
    except (LookupError, ValueError, SyntaxError, TypeError):
        raise FollowcamError(
            "The model's metadata has no class names. Give --names, a file with one per line."
        ) from None


def import_model(path: Path, name: str, names_path: Path | None) -> ModelCard:
    """Check that the ONNX file at `path` runs as a detector, and store it as model `name`."""
    if path.stat().st_size > _MAX_BYTES:
        raise FollowcamError(f"{path} is over the limit of 1 GB. Export a smaller model.")
    content = path.read_bytes()
    try:
        model = onnx.load_from_string(content)
        input_px = _get_input_size(model)
        (output,) = load_onnx(content, 1).run(np.zeros((3, input_px[1], input_px[0]), np.float32))
        _, _ = output.shape
    except FollowcamError:
        raise
    except Exception as error:  # protobuf and the runtime raise unrelated exception types
        raise FollowcamError(
            f"{path} does not run as a detector ({error}). {_EXPORT_HINT}"
        ) from None
    labels = _read_labels(model, names_path)
    if (layout := _infer_layout(output, input_px, len(labels))) is None:
        raise FollowcamError(
            f"{path} has output shape {output.shape}, which matches no known layout with "
            f"{len(labels)} classes. Check the class names. {_EXPORT_HINT}"
        )
    card = ModelCard(
        version=2,
        width_px=input_px[0],
        height_px=input_px[1],
        labels=labels,
        heads=[],
        layout=layout,
    )
    save_model(name, card, {"float.onnx": content})
    return card
