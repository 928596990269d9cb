"""How steadily `followcam film` films the lecturer, who is selected by box.

The reference boxes are model-labelled: one whole-frame detection a second. The centred view
follows them, so its reversals are a lower bound.
"""

import click
import numpy as np

from benchmarks.folds import load_detector
from benchmarks.framing import can_be_framed, count_reversals, score_views
from benchmarks.lecture_motion import FPS, SOURCE_BOX, iter_images, load_reference
from firmware_app.camera.files import Frame
from firmware_app.evaluation.offline_cropper import OfflineCropper
from firmware_app.evaluation.report import format_table
from firmware_app.framing.offline_crop import FrameRecord
from firmware_app.settings import Settings
from testing.shots import is_well_framed

_DURATION_S = 490
# The settings of each case, and the shot by whose criterion it is scored.
_CASES = {
    "default": ({}, "full"),
    "presenter": ({"profile": "presenter"}, "waist"),
    "presenter, 640x360": ({"profile": "presenter", "output": {"size": (640, 360)}}, "waist"),
    "presenter, 404x720": ({"profile": "presenter", "output": {"size": (404, 720)}}, "waist"),
}


def track_lecturer() -> list[FrameRecord]:
    settings = Settings(profile="presenter", target={"box": load_reference()[0]})
    cropper = OfflineCropper(settings, SOURCE_BOX.size, load_detector())
    for index, image in enumerate(iter_images(0, _DURATION_S)):
        cropper.process_frame(Frame(image, index / FPS))
    return cropper.records


def score_case(records: list[FrameRecord], sections: dict, shot: str) -> dict[str, str]:
    settings = Settings(target={"box": load_reference()[0]}, **sections)
    cropper = OfflineCropper(settings, SOURCE_BOX.size, None)
    cropper.records = records
    crops = cropper.compute_crops()
    indices, boxes = zip(*load_reference().items(), strict=True)
    views = [crops[index] for index in indices]
    width_px, height_px = cropper.size_px
    heights_px = height_px / settings.output.max_enlargement, SOURCE_BOX.h
    result = score_views(
        boxes,
        views,
        [is_well_framed(box, view, shot) for box, view in zip(boxes, views, strict=True)],
        [can_be_framed(box, SOURCE_BOX, width_px / height_px, heights_px, shot) for box in boxes],
        np.array(indices) / FPS,
    )
    # Where max_enlargement rules out the shot's size, the position can still be scored.
    positioned = [
        0 <= relative.y <= 0.25 and 0.25 <= relative.centre[0] <= 0.75
        for box, view in zip(boxes, views, strict=True)
        if view.w / 4 < box.centre[0] < SOURCE_BOX.w - view.w / 4
        for relative in [box.to_relative(view)]
    ]
    path = np.array(crops)
    reversal_count = count_reversals(path[:, :2] + path[:, 2:] / 2, path[:, 2])
    framed_fraction = result.well_framed_count / result.frame_count
    return {
        "Well framed": f"{framed_fraction:.1%} of {result.frame_count}",
        "Well positioned": f"{np.mean(positioned):.1%} of {len(positioned)}",
        "Top cut off": str(sum(box.y < view.y for box, view in zip(boxes, views, strict=True))),
        "Reversals / centred": f"{reversal_count} / {result.centred_reversals}",
        "Zoom reversals": str(count_reversals(path[:, 3:], path[:, 3])),
    }


@click.command(help=__doc__)
def main() -> None:
    records = track_lecturer()
    scores = {name: score_case(records, *case) for name, case in _CASES.items()}
    rows = [[name, *each.values()] for name, each in scores.items()]
    print(format_table(["Settings", *scores["default"]], rows))


if __name__ == "__main__":
    main()
