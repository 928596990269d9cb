"""Average precision at IoU 0.5, on a directory of COCO images with YOLO-style labels."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from firmware_app.camera.files import read_image
from firmware_app.detection.detector import Detector
from firmware_app.geometry import Box


def compute_ap50(detector: Detector, coco: Path) -> float:
    """The mean over classes of the area under the interpolated precision-recall curve."""
    hits = defaultdict(list)
    ground_truth_counts = Counter[str]()
    for path in sorted((coco / "images/val2017").glob("*.jpg")):
        image = read_image(path)
        labels = coco / f"labels/val2017/{path.stem}.txt"
        height, width = image.shape[:2]
        unmatched = defaultdict(list)
        for line in labels.read_text().splitlines() if labels.exists() else []:
            index, x, y, w, h = map(float, line.split())
            label = detector.labels[int(index)]
            unmatched[label].append(
                Box.from_centre((x * width, y * height), (w * width, h * height))
            )
            ground_truth_counts[label] += 1
        for label, score, box, _ in detector.detect(image, 0.005):
            best_match = max(unmatched[label], key=box.iou, default=None)
            hit = best_match is not None and box.iou(best_match) >= 0.5
            if best_match and hit:
                unmatched[label].remove(best_match)
            hits[label].append((score, hit))
    areas = []
    for label, count in ground_truth_counts.items():
        true_positives = np.array([hit for _, hit in sorted(hits[label], reverse=True)], float)
        precision = true_positives.cumsum() / np.arange(1, len(true_positives) + 1)
        areas.append(np.maximum.accumulate(precision[::-1])[::-1] @ true_positives / count)
    return float(np.mean(areas))
