"""Person re-identification: appearance embeddings from OSNet x0.25."""

import math
from pathlib import Path

import cv2
import numpy as np

from firmware_app.detection.runtimes import can_import_onnxruntime, load_onnx
from firmware_app.detection.store import find_embedder_path
from firmware_app.errors import FollowcamError
from firmware_app.geometry import Box, Floats, Image, get_image_size

INPUT_SHAPE = (256, 128, 3)  # of the model's uint8 BGR input
EMBEDDING_SIZE = 512


def _clip_interval(start: float, length: float, limit: int) -> slice:
    """Return the pixels of an interval within [0, `limit`), or else the nearest pixel."""
    first = min(max(round(start), 0), limit - 1)
    return slice(first, max(round(start + length), first + 1))


class PersonEmbedder:
    """Maps a person's image to a unit vector. The dot product of two is their cosine similarity."""

    def __init__(self, model: Path | bytes, threads: int = 1) -> None:
        """Load `model`, and raise ValueError unless it outputs a finite, non-zero embedding."""
        self._runtime = load_onnx(model, threads)
        (output,) = self._runtime.run(np.zeros(INPUT_SHAPE, np.uint8))
        if output.shape != (EMBEDDING_SIZE,) or not 0 < np.linalg.norm(output) < math.inf:
            raise ValueError(f"the output is not a finite, non-zero vector of {EMBEDDING_SIZE}")

    def compute_embedding(self, image: Image, box: Box) -> Floats:
        """Return the float32 embedding of `box`, clipped to the greyscale or BGR `image`."""
        width, height = get_image_size(image)
        crop = image[_clip_interval(box.y, box.h, height), _clip_interval(box.x, box.w, width)]
        crop = cv2.resize(crop, (INPUT_SHAPE[1], INPUT_SHAPE[0]))
        if crop.ndim == 2:
            crop = cv2.cvtColor(crop, cv2.COLOR_GRAY2BGR)
        (output,) = self._runtime.run(crop)
        embedding: Floats = output / np.linalg.norm(output)
        return embedding


def load_embedder(threads: int = 1) -> PersonEmbedder | None:
    """Return None if the model has not been built, or if onnxruntime cannot be imported."""
    path = find_embedder_path()
    if path is None or not can_import_onnxruntime():
        return None
    try:
        return PersonEmbedder(path, threads)
    except ImportError:
        return None
    except Exception as error:  # onnxruntime's exception types have no common base class
        raise FollowcamError(
            f"{path} does not load ({error}). Run `followcam model build` again."
        ) from None
