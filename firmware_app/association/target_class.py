"""How the detector sees the target: its class, and where in a detection its box lies."""

from collections import Counter
from dataclasses import dataclass, field

from firmware_app.detection.decode import Detection
from firmware_app.geometry import UNIT_BOX, Box, find_truncated_axes

_WHOLE_IOU = 0.45
_MIN_SCORE = 0.2
_MIN_PART_AREA = 1 / 50


def find_whole(box: Box, detections: list[Detection], labels: tuple[str, ...]) -> Detection | None:
    """The smallest detection with one of `labels` that `box` is a part of."""
    wholes = (
        each
        for each in detections
        if each.label in labels
        and each.score > _MIN_SCORE
        and each.box.intersection(box).area > 0.7 * box.area
        and box.area > _MIN_PART_AREA * each.box.area
    )
    return min(wholes, key=lambda each: each.box.area, default=None)


@dataclass
class TargetClass:
    """Learned from the detections that are confidently the target's."""

    votes: Counter[str] = field(default_factory=Counter)
    framing: Box = UNIT_BOX  # the target's box, relative to its detection
    detection_rate: float = 0.0
    run_count: int = 0
    learned_framing: Box | None = None  # the same as `framing`, when the gallery last learned

    @property
    def label(self) -> str | None:
        return max(self.votes, key=self.votes.__getitem__, default=None)

    @property
    def is_part(self) -> bool:
        """Whether the target is only a part of what the detector finds, such as a face."""
        return self.framing.area < 0.8 * _WHOLE_IOU

    @property
    def is_detectable(self) -> bool:
        """Whether the detector usually finds the target's own box."""
        return self.detection_rate > 0.6 and not self.is_part

    @property
    def certainty(self) -> float:
        """From 0 to 1, how surely the detector gives the target its class, and no other."""
        share = max(self.votes.values(), default=0) / (self.votes.total() + 30)
        return (self.detection_rate * share) ** 2

    @property
    def miss_evidence(self) -> float:
        """From 0 to 1, how much a miss says. A rate from a few weak detections is uncertain."""
        total = self.votes.total()
        return self.detection_rate**2 * total / (total + 50)

    def compute_agreement(self, label: str | None) -> float:
        """From 0 to 1, how often the target gets `label`, relative to its commonest class."""
        return self.votes[label or ""] / max(self.votes.values(), default=1)

    def record_run(self, detection: Detection | None, weight: float = 1.0) -> None:
        """Count a detector run that found the target, or that missed it with this `weight`."""
        self.run_count += 1
        rate = weight * max(1 / (self.run_count + 2), 0.1)
        strength = min(1.6 * detection.score, 1) if detection else 0  # a weak one may not recur
        self.detection_rate += rate * (strength - self.detection_rate)
        if detection and (self.votes or detection.score > 0.4):
            self.votes[detection.label] += round(100 * detection.score)

    def learn_framing(
        self, box: Box, bounds: Box, detections: list[Detection], whole_labels: tuple[str, ...]
    ) -> Detection | None:
        """Adopt the detection that matches `box`, or else the smallest that it is a part of.

        After the first runs, a box inside a detection is only passing in front of it.
        """
        detections = [each for each in detections if each.score > _MIN_SCORE]
        matches = [each for each in detections if each.box.iou(box) > _WHOLE_IOU]
        best = max(matches, key=lambda each: each.score * each.box.iou(box) ** 2, default=None)
        if self.run_count < 3 and box.h < 1.8 * box.w:  # a taller box is another body
            best = best or find_whole(box, detections, whole_labels)
        if best:
            overlap_count = sum(
                each.box.compute_overlap(box) > 0.3
                for each in detections
                if each.label == best.label
            )
            is_clear = overlap_count == 1 and not any(
                find_truncated_axes(box.union(best.box), bounds)
            )
            if (is_clear and not self.run_count) or not matches:
                self.framing = box.to_relative(best.box)
            elif not any(find_truncated_axes(box, bounds)):
                self.framing = UNIT_BOX.interpolate_to(box.to_relative(best.box), 0.5)
            self.votes[best.label] += round(100 * best.score)
            self.detection_rate, self.run_count = (
                min(1.3 * best.score, 1) * 2 / (self.run_count + 2),
                self.run_count + 1,
            )
        return best
