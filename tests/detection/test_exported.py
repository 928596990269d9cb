"""`model add`, on synthetic networks in each layout that detect a fox where the image is red."""

import json
import math
import os
import resource
import signal
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from firmware_app.detection.exported import Layout
from firmware_app.detection.store import get_model_directory, read_card

# Of the input, which has 192 + 48 + 12 cells:
WIDTH = 128
HEIGHT = 96
FOX = 72, 40, 32, 16  # its centre and size there: in column 4 and row 2 of the cells of 16


def create_output(layout):
    """Return the output tensor that encodes `FOX`, and a mask of its score element."""
    shape, row, values, score_column = {
        "ultralytics": ((252, 6), 9, [*FOX, 0, 0.9], 5),
        "ultralytics-5": ((756, 7), 9, [*FOX, 0.9, 0, 1], 4),
        "ultralytics-nms": ((300, 6), 0, [56, 32, 88, 48, 0.9, 1], 4),
        "ultralytics-rtdetr": ((300, 6), 0, [360 / 640, 200 / 360, 1 / 4, 80 / 360, 0.9, 1], 4),
        "yolox": ((252, 7), 192 + 2 * 8 + 4, [0.5, 0.5, math.log(2), 0, 0.9, 0, 1], 4),
        "yolox-decoded": ((252, 7), 9, [*FOX, 0.9, 0, 1], 4),
    }[layout]
    output, mask = np.zeros((2, *shape), np.float32)
    output[row] = values
    mask[row, score_column] = 1
    return (output.T, mask.T) if layout == "ultralytics" else (output, mask)


def export_model(layout, path):
    output, mask = create_output(layout)
    is_ultralytics = layout.startswith("ultralytics")
    red = np.zeros((1, 3, HEIGHT, WIDTH), np.float32)
    row = 53 if layout == "ultralytics-rtdetr" else 40  # its input is stretched
    red[0, 0 if is_ultralytics else 2, row, 72] = 1 if is_ultralytics else 1 / 255
    constants = {"red": red, "scores": (output * mask)[None], "rest": (output * (1 - mask))[None]}
    nodes = [
        helper.make_node("Mul", ["images", "red"], ["masked"]),
        helper.make_node("ReduceSum", ["masked"], ["redness"], keepdims=0),
        helper.make_node("Mul", ["redness", "scores"], ["scored"]),
        helper.make_node("Add", ["scored", "rest"], ["output0"]),
    ]
    graph = helper.make_graph(
        nodes,
        "foxes",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, red.shape)],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, [1, *output.shape])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    if is_ultralytics:
        helper.set_model_props(model, {"names": "{0: 'hen', 1: 'fox'}"})
    onnx.save(model, path)


@pytest.mark.parametrize("layout", get_args(Layout))
def test_each_layout_is_inferred_and_decoded_to_image_pixels(followcam, layout):
    export_model(layout, "my best.onnx")
    Path("names").write_text("\ufeffhen\r\nfox\r\n\r\n")
    names = [] if layout.startswith("ultralytics") else ["--names", "names"]
    assert f"layout {layout}," in followcam("model", "add", "my best.onnx", *names).output
    image = np.zeros((360, 640, 3), np.uint8)
    image[160:240, 280:440, 2] = 255
    cv2.imwrite("fox.png", image)
    result = json.loads(followcam("detect", "fox.png", "--model", "my-best", "--json").output)
    assert result["detections"] == [{"class": "fox", "score": 0.9, "box": [280, 160, 160, 80]}]


def test_invalid_import_is_reported_and_replaces_nothing(followcam):
    export_model("yolox", "a.onnx")
    assert "Give --names" in followcam("model", "add", "a.onnx").output
    Path("names").write_text("hen\nfox\nowl\nbat")
    assert "with 4 classes" in followcam("model", "add", "a.onnx", "--names", "names").output
    assert "does not run as a detector" in followcam("model", "add", "names").output
    export_model("ultralytics", "a.onnx")
    assert [followcam("model", "add", "a.onnx").exit_code for _ in "12"] == [0, 1]


def test_normalized_boxes_are_not_read_as_pixel_corners(followcam):
    export_model("ultralytics-rtdetr", "a.onnx")
    followcam("model", "add", "a.onnx")
    cv2.imwrite("fox.png", np.full((360, 640, 3), (0, 0, 255), np.uint8))
    assert "fox 0.90 at 280,160,160,80" in followcam("detect", "fox.png", "--model", "a").output


def test_a_dynamic_export_runs_at_its_imgsz(followcam):
    export_model("ultralytics", "a.onnx")
    model = onnx.load("a.onnx")
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = "dynamic"
    model.metadata_props.add(key="imgsz", value=f"[{HEIGHT}, {WIDTH}]")
    onnx.save(model, "a.onnx")
    assert followcam("model", "add", "a.onnx").exit_code == 0
    assert (read_card("a").width_px, read_card("a").height_px) == (WIDTH, HEIGHT)


@pytest.fixture
def read_existing_model(followcam):
    """Adds a model called `a`, and exports a replacement as b.onnx."""
    export_model("ultralytics", "a.onnx")
    export_model("ultralytics-5", "b.onnx")
    followcam("model", "add", "a.onnx")
    return lambda: {path.name: path.read_bytes() for path in get_model_directory("a").iterdir()}


def test_a_failed_write_leaves_the_existing_model(followcam, read_existing_model):
    expected = read_existing_model()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        result = followcam("model", "add", "b.onnx", "--name", "a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 1
    assert "Cannot save the model" in result.output
    assert read_existing_model() == expected


@pytest.mark.parametrize("call_index", range(4))
def test_an_interrupt_leaves_one_whole_model(
    followcam, read_existing_model, monkeypatch, call_index
):
    previous = read_existing_model()
    replace = os.replace
    calls = []

    def replace_with_interrupt(*paths):
        calls.append(paths)
        if len(calls) == call_index + 1:
            signal.raise_signal(signal.SIGINT)
        replace(*paths)

    monkeypatch.setattr(os, "replace", replace_with_interrupt)
    assert followcam("model", "add", "b.onnx", "--name", "a").exit_code != 0
    interrupted = read_existing_model()
    followcam("model", "add", "b.onnx", "--name", "a")
    assert interrupted == (previous if call_index < 2 else read_existing_model())
