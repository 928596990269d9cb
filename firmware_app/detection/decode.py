"""Decodes a YOLO network's raw outputs into detections."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from firmware_app.geometry import Box, Floats, Pair

_NMS_IOU = 0.45


class YoloHead(NamedTuple):
    """The parameters of a Darknet [yolo] layer. model.json stores the fields by position."""

    anchors_px: list[Pair]
    scale_x_y: float  # the gain on the centre offset: above 1, a centre can lie outside its cell


class Detection(NamedTuple):
    """A class label, its confidence, and a box in pixels of the source image."""

    label: str
    score: float
    box: Box
    embedding_bytes: bytes = b""  # float16, for a person who was re-identified

    @property
    def embedding(self) -> Floats | None:
        data = self.embedding_bytes
        return np.frombuffer(data, np.float16).astype(np.float32) if data else None


def _apply_sigmoid(logits: Floats) -> Floats:
    values: Floats = 0.5 + 0.5 * np.tanh(0.5 * logits)
    return values


def decode_heads(
    outputs: Sequence[Floats],
    heads: Sequence[YoloHead],
    labels: Sequence[str],
    input_px: tuple[int, int],
    region: Box,
    threshold: float,
) -> list[Detection]:
    """Return the detections that score above `threshold`, highest score first.

    `outputs` are (rows, columns, channels), computed from `region` resized to `input_px`.
    """
    threshold = min(max(threshold, 1e-6), 1 - 1e-6)
    min_logit = math.log(threshold / (1 - threshold))
    boxes = []
    scores = []
    classes = []
    for output, head in zip(outputs, heads, strict=True):
        rows, columns = output.shape[:2]
        cells = output.reshape(rows, columns, len(head.anchors_px), -1)
        # A score cannot exceed its objectness, so most cells are rejected on the raw logit.
        row, column, anchor = np.nonzero(cells[..., 4] > min_logit)
        raw = cells[row, column, anchor]
        class_scores = _apply_sigmoid(raw[:, 4:5]) * _apply_sigmoid(raw[:, 5:])
        cell_offsets = (_apply_sigmoid(raw[:, :2]) - 0.5) * head.scale_x_y + 0.5
        centres = (np.column_stack([column, row]) + cell_offsets) / (columns, rows)
        sizes = np.exp(np.minimum(raw[:, 2:4], 8)) * np.array(head.anchors_px)[anchor] / input_px
        max_scores = class_scores.max(axis=1)
        selected = max_scores > threshold
        boxes.append(np.column_stack([centres - sizes / 2, sizes])[selected])
        scores.append(max_scores[selected])
        classes.append(class_scores.argmax(axis=1)[selected])
    return apply_nms(
        np.concatenate(boxes),
        np.concatenate(scores),
        np.concatenate(classes),
        labels,
        region,
        threshold,
    )


def apply_nms(
    normalized_boxes: Floats,
    scores: Floats,
    classes: Floats,
    labels: Sequence[str],
    region: Box,
    threshold: float,
) -> list[Detection]:
    """Per-class non-maximum suppression. `normalized_boxes` are in fractions of `region`."""
    boxes_px = (normalized_boxes * (region.size * 2) + (region.x, region.y, 0, 0)).tolist()
    score_list = scores.tolist()
    class_list = classes.tolist()
    indices = cv2.dnn.NMSBoxesBatched(boxes_px, score_list, class_list, threshold, _NMS_IOU)
    return [Detection(labels[class_list[i]], score_list[i], Box(*boxes_px[i])) for i in indices]
