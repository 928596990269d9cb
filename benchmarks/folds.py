"""Two-fold cross-validation: parameters fitted on one fold of the clips are tested on the other."""

from functools import cache
from pathlib import Path

import numpy as np

from firmware_app.association.parameters import Parameters, load_parameters
from firmware_app.detection.detector import Detector
from firmware_app.evaluation.sequences import AnnotatedSequence, find_sequences
from testing.dataset_paths import SHARED_DIRECTORY

# The directory of each dataset.
DATASETS = {"crowds": "clips", "long": "long", "otb": "otb", "other": "other"}
CROWD_CLIP_BY_FOLD = {"a": "ADL-Rundle-6", "b": "PETS09-S2L1"}
OTHER_FOLD = {"a": "b", "b": "a"}
_CLIPS_WITH_SAME_PEOPLE = "uav_group1", "uav_group3_2"
# The clips of data/subjects, by dataset. The two BoBoT clips show one corridor.
_ADDED_FOLDS = {
    "crowds": {"ETH-Pedcross2": "b"},
    "long": {"bobot_F": "a", "bobot_I": "a", "lasot_dog-1": "b"},
}
load_detector = cache(Detector)


def get_parameters_path(fold: str) -> Path:
    """Return the path of the parameters that were fitted on `fold` alone."""
    return Path(__file__).with_name("parameters") / f"{fold}.json"


def load_held_out_parameters(fold: str) -> Parameters:
    """Load the parameters for evaluating on `fold`, which were fitted on the other fold."""
    return load_parameters(get_parameters_path(OTHER_FOLD[fold]))


@cache
def list_clips(dataset: str) -> list[tuple[str, AnnotatedSequence]]:
    """Return the fold and sequence of each clip. Folds alternate in name order."""
    directory = SHARED_DIRECTORY / "data"
    sequences = find_sequences([directory / DATASETS[dataset]])
    folds = {each.name: "ab"[index % 2] for index, each in enumerate(sequences)}
    if _CLIPS_WITH_SAME_PEOPLE[0] in folds:
        folds[_CLIPS_WITH_SAME_PEOPLE[1]] = folds[_CLIPS_WITH_SAME_PEOPLE[0]]
        folds["uavdt_S1606"] = "a"
    added = _ADDED_FOLDS.get(dataset, {})
    sequences += find_sequences([directory / "subjects" / name for name in added])
    return [((folds | added)[each.name], each) for each in sequences]


@cache
def list_background_images(fold: str) -> list[Path]:
    """Return the COCO images of `fold` with no person, and no object over 40% of the area."""
    paths = []
    for label_path in sorted((SHARED_DIRECTORY / "data/coco/labels/val2017").iterdir()):
        rows = np.array(label_path.read_text().split(), float).reshape(-1, 5)
        if (rows[:, 0] > 0).all() and (rows[:, 3] * rows[:, 4] < 0.4).all():
            paths.append(SHARED_DIRECTORY / "data/coco/images/val2017" / f"{label_path.stem}.jpg")
    return paths["ab".index(fold) :: 2]
