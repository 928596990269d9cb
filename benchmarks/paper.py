"""Accuracy of the paper's whole system, detector included, with adaptive and fixed rates."""

from functools import partial

from firmware_app.detection.detector import Detector
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.evaluation.report import format_groups, group_by_attribute
from firmware_app.evaluation.runs import score_runs
from firmware_app.evaluation.sequences import find_sequences
from firmware_app.framing.settings import TargetSettings
from testing.dataset_paths import SHARED_DIRECTORY


class ClassAwareFollower(OfflineFollower):
    """Starts from the given box, and knows the sequence's class. Detections take one frame."""

    def __init__(self, detector: Detector, label: str | None, preset: str) -> None:
        super().__init__(detector, preset, latency_s=0.0)
        self._classes = (label,) if label else ()

    def start(self, target: TargetSettings) -> None:
        super().start(target.model_copy(update={"classes": self._classes}))


def main() -> None:
    detector = Detector()
    sequences = find_sequences([SHARED_DIRECTORY / "data/otb"])
    rows = (
        line.split("\t")
        for line in (SHARED_DIRECTORY / "data/sequences.tsv").read_text().splitlines()
    )
    classes = {row[0]: row[5] for row in rows if row[5] != "-"}
    results = {"paper": [], "paper+fixed": []}
    for sequence in sequences:
        systems = {
            name: partial(ClassAwareFollower, detector, classes.get(sequence.name), name)
            for name in results
        }
        for name, score in score_runs(systems, sequence).items():
            results[name].append(score)
    groups = {
        name: members
        for name, members in group_by_attribute(sequences).items()
        if name[:2] in ("FM", "MB")
    }
    print(format_groups(results, "Sequences", {"All": range(len(sequences)), **groups}))


if __name__ == "__main__":
    main()
