"""Commands that process recorded files: `track`, `film`, `eval` and `replay`."""

import contextlib
from functools import partial
from pathlib import Path
from typing import Any

import click

from firmware_app.cli import options
from firmware_app.errors import FollowcamError

_CROP_COLUMNS = "crop_x", "crop_y", "crop_w", "crop_h"


@click.command()
@click.argument("source", type=options.EXISTING_PATH)
@options.box
@options.classes
@options.identity
@click.option("--out", type=options.CSV_OUTPUT, required=True, help="The CSV: one row per frame.")
@click.option("--video", type=options.VIDEO_OUTPUT, help="Also write an annotated video.")
@click.option("--preset", default="default", help="The tracker preset.")
@click.option("--no-detector", is_flag=True, help="Find a lost subject by its appearance alone.")
@click.option(
    "--choose", type=click.Choice(["auto", "largest", "central", "surest"]), default="auto"
)
@options.fps
@options.create_name_option("--model", "yolov4-tiny", "The built model to detect with.")
def track(
    source: Path,
    box: tuple[float, ...] | None,
    classes: tuple[str, ...],
    identity: Path | None,
    out: Path,
    video: Path | None,
    preset: str,
    no_detector: bool,
    choose: str,
    fps: float,
    model: str,
) -> None:
    """Follow a subject through every frame of a video or a directory of images."""
    if not (box or classes or identity):
        raise click.UsageError(
            "Specify a target with --box X,Y,W,H, --class NAME or --identity FILE."
        )
    options.check_output_paths(source, out, video, identity)

    from firmware_app.camera.files import VideoReader
    from firmware_app.cli import tracking_output
    from firmware_app.evaluation.offline import OfflineFollower
    from firmware_app.images import annotate_image
    from firmware_app.media.video_writer import open_video_writer
    from firmware_app.service.detector_loading import load_detector
    from firmware_app.settings import Settings

    target = {"class": ",".join(classes) or (), "box": box, "identity": identity, "choose": choose}
    settings = Settings.model_validate(
        {"target": target, "detector": {"enabled": not no_detector, "model": model}}
    )
    reader = VideoReader(source, fps)
    follower = OfflineFollower(load_detector(settings), preset, latency_s=0.0)
    follower.start(settings.target)
    frame_count = 0
    tracked_count = 0
    with (
        tracking_output.open_csv_writer(out) as add_row,
        open_video_writer(video, reader.fps) if video else contextlib.nullcontext() as add_frame,
    ):
        for frame in tracking_output.iter_with_progress(reader):
            result = follower.process_frame(frame)
            add_row(tracking_output.format_row(frame_count, frame.time_s, result))
            if add_frame:
                caption = f"frame {frame_count}"
                image = annotate_image(frame.image, result.state, result.box, caption)
                add_frame(image, frame.time_s)
            frame_count += 1
            tracked_count += result.state == "tracking"
    click.echo(
        f"Wrote {out}: tracking in {tracked_count} of {frame_count} frames, with "
        f"{follower.detector.run_count} detector runs."
    )
    tracking_output.warn_if_damaged(reader)


@click.command()
@click.argument("source", type=options.EXISTING_PATH)
@options.box
@options.classes
@options.identity
@click.option(
    "--shot",
    type=options.create_choice("auto", "full", "waist", "close"),
    help="How much of a person to show.  [default: auto]",
)
@click.option("--size", metavar="WxH", help="As in 720x1280.  [default: the source's, up to 720p]")
@click.option("--preset", help="The tracker preset.  [default: default]")
@options.fps
@click.option("--config", "-c", type=options.FILE, help="Settings. Other options override them.")
@click.option("--out", type=options.VIDEO_OUTPUT, required=True, help="The output video.")
@click.option(
    "--csv", "csv_path", type=options.CSV_OUTPUT, help="Also write each frame's box and crop."
)
def film(
    source: Path,
    box: tuple[float, ...] | None,
    classes: tuple[str, ...],
    identity: Path | None,
    shot: str | None,
    size: str | None,
    preset: str | None,
    fps: float,
    config: Path | None,
    out: Path,
    csv_path: Path | None,
) -> None:
    """Film a subject inside a video or a directory of images. By default, a person."""
    options.check_output_paths(source, out, csv_path, config, identity)

    from tqdm import tqdm

    from firmware_app.camera.files import VideoReader
    from firmware_app.cli import tracking_output
    from firmware_app.evaluation.offline_cropper import OfflineCropper
    from firmware_app.geometry import get_image_size
    from firmware_app.media.audio_transcoder import open_audio_tracks
    from firmware_app.media.video_writer import open_video_writer
    from firmware_app.service.detector_loading import load_detector
    from firmware_app.settings import Settings, load_settings, override_settings

    settings = load_settings(config) if config else Settings()
    if box or identity:  # either option overrides both settings
        selection = settings.target.model_copy(update={"box": box, "identity": identity})
        settings = settings.model_copy(update={"target": selection})
    has_subject = settings.target.box or settings.target.identity or settings.target.classes
    target = {"class": ",".join(classes) or (None if has_subject else "person")}
    settings = override_settings(
        settings,
        target=target,
        framing={"shot": shot},
        output={"size": size},
        tracker={"preset": preset},
    )
    reader = VideoReader(source, fps)
    rows = []
    source_px = get_image_size(next(iter(reader)).image)
    cropper = OfflineCropper(settings, source_px, load_detector(settings))
    with (
        tracking_output.open_csv_writer(csv_path, *_CROP_COLUMNS) as add_row,
        open_audio_tracks(source) as audio_tracks,
        open_video_writer(out, reader.fps, True, audio_tracks) as add_frame,
    ):
        for index, frame in enumerate(tracking_output.iter_with_progress(reader, "Tracking")):
            result = cropper.process_frame(frame)
            if csv_path:
                rows.append(tracking_output.format_row(index, frame.time_s, result))
        crops = cropper.compute_crops()
        progress = tqdm(crops, "Cropping", leave=False, unit="frame", disable=None)
        for image, crop in zip(reader.read_raw_images(), progress, strict=False):
            add_frame(image.crop_and_resize(crop, cropper.size_px), image.time_s or 0.0)
        for row, crop in zip(rows, crops, strict=False):
            add_row([*row[:-1], *(f"{value:.2f}" for value in crop), row[-1]])
    tracked_count = sum(record.state == "tracking" for record in cropper.records)
    click.echo(f"Wrote {out}: tracking in {tracked_count} of {len(crops)} frames.")
    if not tracked_count:
        click.echo("No subject was found, so nothing is cropped. Try --class or --box.", err=True)
    tracking_output.warn_if_damaged(reader)


@click.command("eval")
@click.argument(
    "directories", metavar="FOLDERS...", nargs=-1, required=True, type=options.EXISTING_DIRECTORY
)
@click.option(
    "--preset",
    "presets",
    multiple=True,
    help="A tracker to run. May be repeated.  [default: default]",
)
@click.option(
    "--boxes",
    multiple=True,
    type=options.EXISTING_DIRECTORY,
    help="A directory of another tracker's NAME.txt files.",
)
@click.option(
    "--robust",
    is_flag=True,
    help="Eight runs per sequence: later starts, reversed, mirrored, shifted, fewer frames.",
)
@click.option(
    "--starts", is_flag=True, help="Four runs to the end: original, mirrored, and two later starts."
)
@click.option(
    "--detector", "with_detector", is_flag=True, help="Score the whole follower, detector included."
)
@click.option(
    "--late",
    "latency_frames",
    type=click.IntRange(1, 300),
    help="The detector's latency, in frames.  [default: 0.15 s]",
)
@options.fps
@click.option("--per-sequence", is_flag=True, help="Also print each sequence's scores.")
@click.option(
    "--plot", type=options.PLOT_OUTPUT, default="eval.png", help="The precision and success plots."
)
def evaluate(
    directories: tuple[Path, ...],
    presets: tuple[str, ...],
    boxes: tuple[Path, ...],
    robust: bool,
    starts: bool,
    with_detector: bool,
    latency_frames: int | None,
    fps: float,
    per_sequence: bool,
    plot: Path,
) -> None:
    """Score trackers on directories of annotated video, in OTB's or MOT's format."""
    from firmware_app.camera.files import VideoReader
    from firmware_app.detection.detector import Detector
    from firmware_app.evaluation.comparison import compare_trackers, report_results
    from firmware_app.evaluation.offline import SBC_DETECTOR_LATENCY_S, OfflineFollower
    from firmware_app.evaluation.plans import ONE_PASS, ROBUST, STARTS
    from firmware_app.evaluation.sequences import find_sequences
    from firmware_app.tracking.presets import find_preset
    from firmware_app.tracking.tracker import Tracker

    variants = ROBUST * robust + STARTS * starts or ONE_PASS
    if boxes and variants != ONE_PASS:
        raise FollowcamError(
            "--boxes has one pass per sequence, so it cannot be used with --robust or --starts."
        )
    if not presets and not boxes:
        presets = ("default",)
    names = [name.strip() for listed in presets for name in listed.split(",")]
    detector = Detector() if with_detector else None
    latency = (0.0, latency_frames) if latency_frames else (SBC_DETECTOR_LATENCY_S, 1)
    factories: dict[str, Any] = {}
    for name in names:
        find_preset(name)
        factories[name] = (
            partial(OfflineFollower, detector, name, *latency)
            if detector
            else partial(Tracker, name)
        )
    sequences = find_sequences(directories, fps)
    for sequence in sequences:
        if isinstance(sequence.video, VideoReader):
            options.check_output_paths(sequence.video.path, plot)
    results = compare_trackers(factories, boxes, sequences, variants)
    click.echo(report_results(results, sequences, per_sequence, plot))


@click.command()
@click.argument("log", type=options.EXISTING_FILE)
@click.option(
    "--video", type=options.VIDEO_OUTPUT, default="replay.mp4", help="The annotated video."
)
@click.option("--plot", type=options.PLOT_OUTPUT, default="replay.png", help="The timeline.")
def replay(log: Path, video: Path, plot: Path) -> None:
    """Replay a run log through the pipeline, and check that the decisions match."""
    options.check_output_paths(log, video, plot)

    from firmware_app.evaluation.plots import plot_timeline
    from firmware_app.images import annotate_image
    from firmware_app.media.video_writer import open_video_writer
    from firmware_app.service.replay import Replay
    from firmware_app.status import add_view_status, build_subject_status

    log_replay = Replay(log)
    times_s = []
    rows = []
    mismatches = []
    with open_video_writer(video, 30) as add_frame:
        for index, (entry, decision, pipeline) in enumerate(log_replay):
            image, time_s = entry.inputs.frame
            result = decision.tracking
            if (result.state, decision.actuation.command) != (entry.state, entry.command):
                mismatches.append(index)
            status = add_view_status(build_subject_status(pipeline, decision), pipeline, decision)
            times_s.append(time_s)
            rows.append((status, decision.actuation.command))
            caption = status.actuator.activity or ""
            add_frame(annotate_image(image, result.state, result.box, caption), time_s)
        if not rows:
            raise FollowcamError(f"{log} contains no frames. Choose another run log.")
    plot_timeline(plot, [time_s - times_s[0] for time_s in times_s], rows)
    click.echo(f"Replayed {len(rows)} frames into {video} and {plot}.")
    if log_replay.has_identity:
        click.echo(
            f"The replay is not exact, and {len(mismatches)} decisions differ: the run followed a "
            "saved identity, which a run log never contains."
        )
        return
    if mismatches and not log_replay.is_exact:
        click.echo(
            f"{len(mismatches)} decisions differ, since the log began at a reload and lacks the "
            "state learned before it. For an exact replay, restart followcam with the run log on."
        )
        return
    if mismatches:
        raise FollowcamError(
            f"{len(mismatches)} decisions differ from the log's, from frame {mismatches[0]} on. "
            "This is expected if another release or CPU type recorded it."
        )
    click.echo("Every state and command is the same as in the run.")
