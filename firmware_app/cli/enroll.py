"""`followcam enroll`: saves the identity of one subject from a recorded file."""

from pathlib import Path

import click

from firmware_app.cli import options
from firmware_app.errors import FollowcamError

_DETECTION_INTERVAL_S = 0.5


@click.command()
@click.argument("source", type=options.EXISTING_PATH)
@options.box
@options.classes
@click.option("--out", type=options.IDENTITY_OUTPUT, required=True, help="The identity file.")
@options.fps
@options.create_name_option("--model", "yolov4-tiny", "The built model to detect with.")
def enroll(
    source: Path,
    box: tuple[float, ...] | None,
    classes: tuple[str, ...],
    out: Path,
    fps: float,
    model: str,
) -> None:
    """Save one subject's appearance from a video or a directory of images. By default, a person."""
    options.check_output_paths(source, out)

    from firmware_app.camera.files import VideoReader
    from firmware_app.cli import tracking_output
    from firmware_app.evaluation.offline import OfflineFollower
    from firmware_app.service.detector_loading import load_detector
    from firmware_app.settings import Settings
    from firmware_app.storage.identity_file import save_identity

    labels = ",".join(classes) or (() if box else "person")
    rules = {"give_up_s": "never", "look_every_s": _DETECTION_INTERVAL_S}
    settings = Settings.model_validate(
        {"target": {"class": labels, "box": box, **rules}, "detector": {"model": model}}
    )
    reader = VideoReader(source, fps)
    detector = load_detector(settings)
    follower = OfflineFollower(detector, latency_s=0.0)
    follower.start(settings.target)
    manager = follower.target_manager
    manager.is_box_allowed = lambda _: manager.target is None  # not even a stationary one's rival
    tracked_times_s = []
    for frame in tracking_output.iter_with_progress(reader):
        state = follower.process_frame(frame).state
        if state == "searching":  # a later match could add a stranger to the gallery
            break
        if state == "tracking":
            tracked_times_s.append(frame.time_s)
    if not (manager.target and tracked_times_s):
        raise FollowcamError(
            f"No {labels or 'subject'} was tracked in {source}, so nothing is saved. "
            "Give the subject's --box in the first frame, or another --class."
        )
    identity = manager.target.export_identity()
    save_identity(out, identity)
    click.echo(
        f"Wrote {out}: the {identity.label or 'subject'} from {tracked_times_s[0]:.1f} to "
        f"{tracked_times_s[-1]:.1f} s. Samples: {len(identity.descriptors)} of colour, "
        f"{len(identity.embeddings)} for re-identification."
    )
    if identity.label in ("person", None) and not (detector and detector.embedder):
        click.echo(
            "The re-identification model is missing, so a person is matched by colour only. "
            "Run `followcam model build`, and enroll again.",
            err=True,
        )
    tracking_output.warn_if_damaged(reader)
