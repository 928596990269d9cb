"""Reads annotated sequences: in OTB's format, with one subject, or MOT's, with many."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from firmware_app.camera.files import VIDEO_SUFFIXES, Frame, VideoReader, list_visible_files
from firmware_app.errors import FollowcamError
from firmware_app.evaluation.ground_truth import MAX_TEXT_MB, AnnotatedSubject, read_boxes
from firmware_app.evaluation.mot import read_mot_tracks, select_subjects
from firmware_app.files import read_text
from firmware_app.geometry import Floats, get_image_size

OTB_GROUND_TRUTH_FILE = "groundtruth_rect.txt"
_GROUND_TRUTH_FILES = OTB_GROUND_TRUTH_FILE, "gt.txt", "gt/gt.txt"


class AnnotatedSequence(NamedTuple):
    """A video with ground truth. `attributes` are challenge labels such as OTB's OCC."""

    name: str
    video: Iterable[Frame]
    size_px: tuple[int, int]
    subjects: list[AnnotatedSubject]
    attributes: tuple[str, ...] = ()

    @property
    def ground_truth(self) -> Floats:
        """The first subject's boxes."""
        return self.subjects[0].ground_truth

    def iter_frames(self) -> Iterator[Frame]:
        """Yield every frame, then raise if their count differs from the ground truth's."""
        count = 0
        for frame in self.video:
            count += 1
            yield frame
        if count != len(self.ground_truth):
            raise FollowcamError(
                f"There are {count} frames but {len(self.ground_truth)} ground-truth boxes. "
                f"Give {OTB_GROUND_TRUTH_FILE} one line per frame."
            )


def _read_attributes(directory: Path) -> tuple[str, ...]:
    """Read the sequence's attributes from a sequences.tsv one or two levels above `directory`."""
    for table in (parent / "sequences.tsv" for parent in directory.resolve().parents[:2]):
        if table.is_file():
            lines = read_text(table, MAX_TEXT_MB).splitlines()
            for row in csv.DictReader(lines, delimiter="\t"):
                if row.get("name") == directory.name:
                    return tuple(re.findall(r"\w+", row.get("attributes") or ""))
    return ()


def _open_video(directory: Path, default_fps: float) -> VideoReader:
    if (info := directory / "seqinfo.ini").is_file():
        match = re.search(r"(?im)^\s*frameRate\s*=\s*(\d+\.?\d*)", read_text(info, MAX_TEXT_MB))
        default_fps = (match and float(match[1])) or default_fps
    images = (each for each in (directory / "img", directory / "img1") if each.is_dir())
    sources = [*images, *list_visible_files(directory, VIDEO_SUFFIXES), directory]
    return VideoReader(sources[0], default_fps)


def _find_ground_truth(directory: Path) -> Path | None:
    paths = (directory / name for name in _GROUND_TRUTH_FILES)
    return next(filter(Path.is_file, paths), None)


def _read_sequence(
    directory: Path, ground_truth_path: Path, default_fps: float
) -> AnnotatedSequence:
    video = _open_video(directory, default_fps)
    size_px = get_image_size(next(iter(video)).image)
    if ground_truth_path.name == OTB_GROUND_TRUTH_FILE:
        subjects = [AnnotatedSubject.from_boxes(read_boxes(ground_truth_path))]
    else:
        count = video.frame_count if video.path.is_dir() else sum(1 for _ in video)
        subjects = select_subjects(read_mot_tracks(ground_truth_path, count), size_px, video.fps)
    return AnnotatedSequence(
        directory.resolve().name, video, size_px, subjects, _read_attributes(directory)
    )


def find_sequences(
    directories: Iterable[Path], default_fps: float = 30.0
) -> list[AnnotatedSequence]:
    """Read each directory as a sequence or a parent of sequences. Omit those with no subject."""
    sequences: list[AnnotatedSequence] = []
    for directory in directories:
        candidates = [directory] if _find_ground_truth(directory) else sorted(directory.iterdir())
        loaded = [
            _read_sequence(each, path, default_fps)
            for each in candidates
            if (path := _find_ground_truth(each))
        ]
        if not loaded:
            raise FollowcamError(
                f"There is no {OTB_GROUND_TRUTH_FILE} or gt.txt in {directory} or its "
                "subdirectories. Check the path."
            )
        if not any(each.subjects for each in loaded):
            raise FollowcamError(
                f"Nobody in {directory} is clearly visible and stays for 3 s. Use a longer clip."
            )
        sequences += [each for each in loaded if each.subjects]
    return sequences
