"""The target's appearance, and that of the distractors that were seen beside it."""

import math
from collections import deque

import numpy as np

from firmware_app.association.background import BackgroundModel
from firmware_app.association.descriptor import Descriptor, compute_descriptor
from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.parameters import Features
from firmware_app.geometry import Box, Floats, clamp, compute_ramp

_MAX_SAMPLE_COUNT = 12
_MAX_DISTRACTOR_COUNT = 16
_SAMPLE_INTERVAL_S = 0.7
_MIN_LOG_GAIN = 0.15
# Features are relative to a similarity that says little either way.
NEUTRAL_SIMILARITY = 0.75


class Gallery:
    """Descriptors and embeddings. The first of each stays, and later ones are kept diverse."""

    def __init__(
        self,
        descriptors: list[Descriptor],
        embeddings: list[Floats],
        illumination: tuple[float, ...],
    ) -> None:
        self.descriptors = descriptors
        self.embeddings = embeddings
        self.illumination = illumination  # of the latest descriptor
        self._sampled_s = -math.inf
        self.embedded_s = -math.inf
        self._typical = 0.85  # the running mean of the target's own colour similarity
        self._typical_embedding = 0.8  # and of its embeddings' similarity
        self._stack_descriptors()
        # A sample joins when the next is taken, so that a box that is drifting cannot match itself.
        self._pending: tuple[Descriptor, tuple[float, ...]] | None = None
        self._backgrounds = deque[BackgroundModel](maxlen=5)
        self._distractor_colours: dict[int, Floats] = {}
        self._distractor_embeddings: dict[int, Floats] = {}

    @property
    def distractor_count(self) -> int:
        return len(self._distractor_colours)

    def is_distractor(self, track_id: int) -> bool:
        return track_id in self._distractor_colours

    def describe_box(self, frame: RegisteredFrame, box: Box) -> Descriptor:
        """The descriptor of `box`, compensated for the illumination if that matches better."""
        descriptor = compute_descriptor(frame.image, box)
        log_gains = [a - b for a, b in zip(self.illumination[:3], frame.illumination, strict=False)]
        if max(map(abs, log_gains)) < _MIN_LOG_GAIN:
            return descriptor
        compensated = compute_descriptor(frame.image, box, np.exp(log_gains))
        return max(descriptor, compensated, key=lambda each: float(self._mean @ each.colour))

    def compute_saturation_change(self, frame: RegisteredFrame) -> float:
        """1 if the camera has switched between colour and grey since the latest descriptor."""
        return compute_ramp(abs(self.illumination[3] - frame.illumination[3]), 0.6, 1.4)

    def compare_colour(self, descriptor: Descriptor) -> float:
        """The mean of the similarities to the nearest sample and to the mean sample."""
        colour = descriptor.colour
        return float((self._matrices[0] @ colour).max() + self._mean @ colour) / 2

    def compare_descriptor(self, frame: RegisteredFrame, descriptor: Descriptor) -> Features:
        colour = self.compare_colour(descriptor)
        luma, template = (float((self._matrices[i] @ descriptor[i]).max()) for i in (1, 2))
        margin = _compute_margin(colour, descriptor.colour, self._distractor_colours)
        change = self.compute_saturation_change(frame)
        return {
            "colour": (1 - change) * (colour - NEUTRAL_SIMILARITY),
            "colour_match": max(colour - 0.75, 0),
            "colour_anomaly": (1 - change)
            * clamp((colour - self._typical) / (1.1 - self._typical), -4, 0),
            "colour_margin": (1 - change) * margin,
            "luma": luma - 0.9,
            "template": template - 0.5,
            "saturation_change": change,
        }

    def compare_background(self, frame: RegisteredFrame, box: Box) -> float:
        """From 0, by how much `box` resembles something that was there beside the target."""
        models = [
            self._backgrounds[i] for i in {0, len(self._backgrounds) // 2} if self._backgrounds
        ]
        similarity = max((each.compute_similarity(frame, box) for each in models), default=0.0)
        return -math.log(min(2.1 - 2 * similarity, 1))

    def compare_embedding(self, embedding: Floats) -> Features:
        similarity = float(np.sort(np.array(self.embeddings) @ embedding)[-2:].mean())
        return {
            "embedding": similarity - NEUTRAL_SIMILARITY,
            # What is typical is not known from a few embeddings.
            "embedding_anomaly": min(similarity - self._typical_embedding + 0.08, 0)
            * compute_ramp(len(self.embeddings), 1, 7),
            "embedding_margin": _compute_margin(similarity, embedding, self._distractor_embeddings),
        }

    def add_descriptor(self, frame: RegisteredFrame, box: Box) -> None:
        if frame.time_s - self._sampled_s < _SAMPLE_INTERVAL_S:
            return
        self._sampled_s = frame.time_s
        self._backgrounds.append(BackgroundModel(frame, box))
        if self._pending:
            descriptor, self.illumination = self._pending
            self.descriptors.append(descriptor)
            if len(self.descriptors) > _MAX_SAMPLE_COUNT:
                del self.descriptors[_find_redundant([each.colour for each in self.descriptors])]
            self._stack_descriptors()
        self._pending = compute_descriptor(frame.image, box), frame.illumination

    def update_typical(self, features: Features, dt_s: float) -> None:
        """Adapt to the target's own `features`, from `compare_descriptor`."""
        colour = features.get("colour", 0) + NEUTRAL_SIMILARITY
        self._typical += (colour - self._typical) * dt_s / (1 if colour > self._typical else 10)

    def discard_pending(self) -> None:
        self._pending = None

    def add_embedding(self, embedding: Floats, time_s: float) -> None:
        self.embedded_s = time_s
        if self.embeddings:
            similarity = float((np.array(self.embeddings) @ embedding).max())
            self._typical_embedding += 0.2 * (similarity - self._typical_embedding)
        self.embeddings.append(embedding)
        if len(self.embeddings) > _MAX_SAMPLE_COUNT:
            del self.embeddings[_find_redundant(self.embeddings)]

    def add_distractor(self, track_id: int, colour: Floats, embedding: Floats | None) -> None:
        pairs = (self._distractor_colours, colour), (self._distractor_embeddings, embedding)
        for vectors, vector in pairs:
            if vector is not None:
                vectors[track_id] = vector
            if len(vectors) > _MAX_DISTRACTOR_COUNT:
                del vectors[min(vectors)]

    def _stack_descriptors(self) -> None:
        self._matrices = [np.array(each) for each in zip(*self.descriptors, strict=True)]
        mean = self._matrices[0].mean(axis=0)
        self._mean = mean / np.linalg.norm(mean)


def _compute_margin(similarity: float, vector: Floats, distractors: dict[int, Floats]) -> float:
    """By how much `vector` is nearer to a distractor than to the target, as a negative number."""
    nearest = max((float(each @ vector) for each in distractors.values()), default=0.0)
    return clamp(similarity - nearest - 0.1, -0.4, 0.0)


def _find_redundant(vectors: list[Floats]) -> int:
    """The index of the vector that is nearest to another, other than the first and the last."""
    matrix = np.array(vectors)
    similarities = matrix @ matrix.T - np.eye(len(vectors))
    return 1 + int(similarities.max(axis=1)[1:-1].argmax())
