"""Preprocessing and decoding for detectors exported to ONNX by Ultralytics or YOLOX."""

from functools import cache
from typing import Literal

import cv2
import numpy as np

from firmware_app.detection.decode import Detection, apply_nms
from firmware_app.geometry import Box, Floats, Image, Pair, get_image_size

# Output layouts. Each has one row per candidate, except "ultralytics", which has one column.
Layout = Literal[
    "ultralytics",  # centre, size and each class's score: YOLOv8 and 11
    "ultralytics-5",  # centre, size, objectness and each class's score
    "ultralytics-nms",  # corners, score and class: YOLOv10 and 26, or exported with NMS
    "ultralytics-rtdetr",  # centre and size from 0 to 1, score and class
    "yolox",  # as ultralytics-5, but in cells of its grid, and from BGR of 0 to 255
    "yolox-decoded",  # the same, in pixels
]
_PADDING_LEVEL = 114
_STRIDES_PX = 8, 16, 32


@cache
def build_yolox_grid(input_px: tuple[int, int]) -> Floats:
    """Return the column, row and stride of each of YOLOX's output cells."""
    cells = [
        (column, row, stride)
        for stride in _STRIDES_PX
        for row in range(input_px[1] // stride)
        for column in range(input_px[0] // stride)
    ]
    return np.array(cells, np.float32)


def preprocess_image(
    image: Image, input_px: tuple[int, int], layout: Layout
) -> tuple[Floats, Pair]:
    """Return the input tensor, and the x and y scale from `image` to it.

    RT-DETR takes a stretched image. The others take it letterboxed, aligned to the top left.
    """
    width, height = get_image_size(image)
    scale = input_px[0] / width, input_px[1] / height
    if layout != "ultralytics-rtdetr":
        scale = min(scale), min(scale)
    width, height = max(round(scale[0] * width), 1), max(round(scale[1] * height), 1)
    padded = np.full((input_px[1], input_px[0], 3), _PADDING_LEVEL, np.uint8)
    padded[:height, :width] = cv2.resize(image, (width, height))
    is_rgb = layout.startswith("ultralytics")
    return cv2.dnn.blobFromImage(padded, 1 / 255 if is_rgb else 1, swapRB=is_rgb)[0], scale


def decode_exported(
    output: Floats,
    layout: Layout,
    labels: list[str],
    input_px: tuple[int, int],
    input_region: Box,  # the area of the source image that the input covers, with its padding
    threshold: float,
) -> list[Detection]:
    """Return the detections that score above `threshold` after NMS, highest score first."""
    rows = output.T if layout == "ultralytics" else output
    boxes = rows[:, :4].copy()
    if layout in ("ultralytics-nms", "ultralytics-rtdetr"):
        if layout == "ultralytics-nms":
            boxes[:, 2:] -= boxes[:, :2]
        else:
            boxes[:, :2] -= boxes[:, 2:] / 2
            boxes *= input_px * 2
        scores = rows[:, 4] * (rows[:, 5] < len(labels))
        classes = rows[:, 5].astype(int)
    else:
        if layout == "yolox":
            cells = build_yolox_grid(input_px)
            boxes[:, :2] += cells[:, :2]
            boxes[:, 2:] = np.exp(np.minimum(boxes[:, 2:], 8))
            boxes *= cells[:, 2:]
        boxes[:, :2] -= boxes[:, 2:] / 2
        class_scores = rows[:, 4:] if layout == "ultralytics" else rows[:, 5:] * rows[:, 4:5]
        scores = class_scores.max(axis=1)
        classes = class_scores.argmax(axis=1)
    selected = scores > threshold
    return apply_nms(
        boxes[selected] / (input_px * 2),
        scores[selected],
        classes[selected],
        labels,
        input_region,
        threshold,
    )
