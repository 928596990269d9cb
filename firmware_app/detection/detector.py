"""Runs a stored detection model on an image, or on a region of one."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from platformdirs import user_cache_path

from firmware_app.detection.decode import Detection, decode_heads
from firmware_app.detection.embedder import load_embedder
from firmware_app.detection.exported import decode_exported, preprocess_image
from firmware_app.detection.runtimes import (
    Runtime,
    get_default_runtime,
    list_gpu_providers,
    load_onnx,
    load_tflite,
)
from firmware_app.detection.store import (
    DEFAULT_MODEL,
    find_built_directory,
    read_card,
)
from firmware_app.errors import FollowcamError
from firmware_app.geometry import Box, Floats, Image, clamp, compute_ramp, get_image_bounds
from firmware_app.tracking.patches import as_bgr

MIN_SCORE = 0.25
_STRIDE_PX = 32
_MIN_EMBEDDED_HEIGHT_PX = 40


class EmbeddingQuery(NamedTuple):
    """Which detected people to embed: at most `max_count`, those nearest to `focus` first."""

    known_boxes: tuple[Box, ...]  # of people who need no embedding
    focus: Box
    max_count: int

    def select_detections(self, detections: list[Detection]) -> list[Detection]:
        people = [
            each
            for each in detections
            if each.label == "person"
            and each.score > MIN_SCORE
            and each.box.h > _MIN_EMBEDDED_HEIGHT_PX
            and all(each.box.iou(box) < 0.5 for box in self.known_boxes)
        ]
        people.sort(key=lambda each: math.dist(each.box.centre, self.focus.centre) / each.box.side)
        return people[: self.max_count]


class DetectionRequest(NamedTuple):
    """One detector run in `region` of `image`."""

    image: Image
    region: Box
    compute_budget: float  # as a multiple of a full-size run
    threshold: float = MIN_SCORE
    trigger: str = "acquire"  # why it runs
    query: EmbeddingQuery | None = None

    def is_truncated(self, box: Box) -> bool:
        """Whether the region cuts `box` inside the image, so that another run would show more."""
        visible = box.scale_by(1.05).intersection(get_image_bounds(self.image))
        return visible.intersection(self.region).area < 0.99 * visible.area

    def compute_coverage(self, box: Box) -> float:
        """From 0 to 1, whether an object at `box` is in the region and large enough to detect."""
        visible = box.intersection(get_image_bounds(self.image))
        if not visible.area:
            return 1.0  # it has left the image
        input_side = box.side * math.sqrt(self.compute_budget / self.region.area)
        inside = visible.intersection(self.region).area / visible.area
        return compute_ramp(inside, 0.6, 0.95) * compute_ramp(input_side, 0.025, 0.07)


def _load_runtime(path: Path, threads: int, is_darknet: bool = True) -> Runtime:
    # The TensorRT profile fits only the input of a model that was built from Darknet files.
    may_use_gpu = path.name.startswith("float") and is_darknet
    gpu_cache = user_cache_path("followcam") / "tensorrt" if may_use_gpu else None
    try:
        if path.suffix == ".onnx":
            return load_onnx(path, threads, gpu_cache)
        return load_tflite(path, threads)
    except FollowcamError:
        raise
    except Exception as error:  # each runtime has its own exception types
        raise FollowcamError(
            f"{path} does not load ({error}). Run `followcam model build` again."
        ) from error


class Detector:
    """A loaded model, and the person re-identification model if that has been built."""

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        runtime: str | None = None,
        precision: str | None = None,
        threads: int = 1,
    ) -> None:
        """The default `precision` is int8, or float on a GPU or if no int8 model was built."""
        self._card = read_card(model)
        directory = find_built_directory(model)
        runtime = runtime or ("onnx" if self._card.layout else get_default_runtime())
        self.labels = self._card.labels
        if precision is None:
            on_gpu = runtime == "onnx" and list_gpu_providers()
            precision = "int8" if (directory / "int8.onnx").exists() and not on_gpu else "float"
        path = directory / f"{precision}.{runtime}"
        if not path.is_file():
            raise FollowcamError(
                f"{path} has not been built. Run `followcam model build`: for tflite with the "
                "`tflite` extra installed, and for an int8 model of your own with --images."
            )
        # Called after each inference.
        self.yield_to_frame_loop: Callable[[], object] = lambda: None
        self._runtime = _load_runtime(path, threads, not self._card.layout)
        self.embedder = load_embedder(threads)
        self.description = f"{model} {precision} on {runtime} ({self._runtime.device})"

    def detect(self, image: Image, threshold: float) -> list[Detection]:
        """Detect in the whole image, stretched to the network's training size."""
        input_px = self._card.width_px, self._card.height_px
        return self._detect_at_size(image, get_image_bounds(image), input_px, threshold)

    def process_request(self, request: DetectionRequest) -> list[Detection]:
        """Return the detections, with embeddings for those that the request's query selects."""
        image, region, compute_budget, threshold, _, query = request
        detections = self.detect_region(image, region, compute_budget, threshold)
        selected = query.select_detections(detections) if query and self.embedder else []
        return [
            each._replace(embedding_bytes=self.compute_embedding(image, each.box))
            if each in selected
            else each
            for each in detections
        ]

    def compute_embedding(self, image: Image, box: Box) -> bytes:
        assert self.embedder
        embedding = self.embedder.compute_embedding(image, box)
        self.yield_to_frame_loop()
        return embedding.astype(np.float16).tobytes()

    def detect_region(
        self, image: Image, region: Box, compute_budget: float, threshold: float
    ) -> list[Detection]:
        """Detect in `region` at its aspect ratio, on `compute_budget` times `detect`'s pixels."""
        left, top, width, height = region.intersection(get_image_bounds(image))
        region = Box(int(left), int(top), int(width), int(height))
        if not region.area:
            return []
        cell_count = compute_budget * self._card.width_px * self._card.height_px / _STRIDE_PX**2
        columns = max(round(math.sqrt(cell_count * clamp(region.w / region.h, 1 / 4, 4))), 2)
        rows = max(round(cell_count / columns), 2)
        crop = image[int(top) : int(top) + int(height), int(left) : int(left) + int(width)]
        input_px = columns * _STRIDE_PX, rows * _STRIDE_PX
        return self._detect_at_size(crop, region, input_px, threshold)

    def _run_network(self, runtime: Runtime, image: Image) -> list[Floats]:
        outputs = runtime.run(image)
        self.yield_to_frame_loop()
        return outputs

    def _detect_at_size(
        self, image: Image, region: Box, input_px: tuple[int, int], threshold: float
    ) -> list[Detection]:
        if layout := self._card.layout:
            input_px = self._card.width_px, self._card.height_px  # an export's size is fixed
            planes, scale = preprocess_image(as_bgr(image), input_px, layout)
            input_region = Box(region.x, region.y, input_px[0] / scale[0], input_px[1] / scale[1])
            (output,) = self._run_network(self._runtime, planes)
            return decode_exported(output, layout, self.labels, input_px, input_region, threshold)
        outputs = self._run_network(self._runtime, as_bgr(cv2.resize(image, input_px)))
        return decode_heads(outputs, self._card.heads, self.labels, input_px, region, threshold)
