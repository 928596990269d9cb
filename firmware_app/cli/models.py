"""Commands for the detector: `detect`, `model build` and `model add`."""

import json
import re
from pathlib import Path

import click

from firmware_app.cli import options
from firmware_app.errors import FollowcamError

_MAX_CALIBRATION_IMAGES = 200


@click.command()
@click.argument("images", nargs=-1, required=True)
@click.option(
    "--runtime", type=options.create_choice("onnx", "tflite"), help="[default: onnx if usable]"
)
@click.option(
    "--precision",
    type=options.create_choice("int8", "float"),
    help="[default: int8, or float on a GPU]",
)
@click.option("--threshold", type=click.FloatRange(0, 1), default=0.3, help="The minimum score.")
@click.option("--json", "as_json", is_flag=True, help="A line of JSON for each image.")
@options.create_name_option("--model", "yolov4-tiny", "The built model.")
def detect(
    images: tuple[str, ...],
    runtime: str | None,
    precision: str | None,
    threshold: float,
    as_json: bool,
    model: str,
) -> None:
    """Detect objects in images."""
    from firmware_app.camera.files import read_image
    from firmware_app.detection.detector import Detector

    detector = Detector(model, runtime, precision)
    has_failed = False
    for name in images:
        try:
            detections = detector.detect(read_image(Path(name)), threshold)
        except FollowcamError as error:  # one bad file must not stop the others
            click.echo(f"Error: {error}", err=True)
            has_failed = True
            continue
        rows = [
            {"class": d.label, "score": round(d.score, 4), "box": [round(v, 1) for v in d.box]}
            for d in detections
        ]
        summary = "; ".join(
            f"{d.label} {d.score:.2f} at {','.join(f'{v:.0f}' for v in d.box)}" for d in detections
        )
        click.echo(
            json.dumps({"image": name, "detections": rows})
            if as_json
            else f"{name}: {summary or 'nothing'}"
        )
    if has_failed:
        raise SystemExit(1)


@click.group()
def model() -> None:
    """Build or add the detector's models."""


@model.command()
@options.darknet_directory
@options.create_name_option(
    "--name",
    None,
    "One model: yolov4-tiny, yolov4, osnet-x0.25, or a name for your own.  "
    "[default: yolov4-tiny and osnet-x0.25]",
)
@click.option(
    "--mirror",
    metavar="URL",
    envvar="FOLLOWCAM_MIRROR",
    help="Download the files from this base URL.",
)
@click.option("--cfg", type=options.EXISTING_FILE, help="A custom Darknet network.")
@click.option("--weights", type=options.EXISTING_FILE, help="Its weights.")
@click.option("--names", type=options.EXISTING_FILE, help="Its classes, one per line.")
@click.option(
    "--images", type=options.EXISTING_DIRECTORY, help="About 50 typical images, for int8."
)
def build(
    directory: Path | None,
    name: str | None,
    mirror: str | None,
    cfg: Path | None,
    weights: Path | None,
    names: Path | None,
    images: Path | None,
) -> None:
    """Build the detector and the re-identification model, into $FOLLOWCAM_MODELS."""
    from tqdm import tqdm

    from firmware_app.camera.files import list_image_paths, read_image
    from firmware_app.detection.build.builder import (
        DarknetFiles,
        build_model,
        fetch_published_files,
    )
    from firmware_app.detection.build.reid_builder import build_embedder, try_build_embedder
    from firmware_app.detection.store import DEFAULT_MODEL, EMBEDDER_MODEL

    if name == EMBEDDER_MODEL and not (cfg or weights or names):
        click.echo(build_embedder(directory, mirror))
        return
    is_default_build = name is None
    if cfg and weights and names and name:
        files = DarknetFiles(cfg, weights, names)
    elif cfg or weights or names:
        raise click.UsageError("A custom model needs all of --cfg, --weights, --names and --name.")
    else:
        name = name or DEFAULT_MODEL
        files = fetch_published_files(name, directory, mirror)
    calibration_images = None
    if images:
        paths = list_image_paths(images)
        paths = paths[:: -(-len(paths) // _MAX_CALIBRATION_IMAGES)]
        calibration_images = map(
            read_image, tqdm(paths, "Measuring ranges", disable=None, leave=False)
        )
    built_paths = build_model(name, files, calibration_images)
    model_files = [
        path.name for path in built_paths if len(path.suffixes) == 1 and path.suffix != ".json"
    ]
    click.echo(f"Built {', '.join(model_files)} in {built_paths[0].parent}.")
    if "int8.onnx" not in model_files:
        click.echo(
            "For int8, which is about twice as fast, add --images with a directory of typical "
            "images."
        )
    if is_default_build:
        click.echo(try_build_embedder(directory, mirror))


@model.command()
@click.argument("file", type=options.EXISTING_FILE)
@options.create_name_option("--name", None, "The model's name.  [default: the file's name]")
@click.option(
    "--names", type=options.EXISTING_FILE, help="Its classes, one per line, if it has none."
)
def add(file: Path, name: str | None, names: Path | None) -> None:
    """Add a detector that Ultralytics or YOLOX exported as ONNX."""
    from firmware_app.detection.build.model_import import import_model
    from firmware_app.detection.store import CARD_FILE, get_model_directory

    if name is None:
        name = re.sub(r"[^\w.-]+", "-", file.stem, flags=re.ASCII).strip("_.-")[:64] or "added"
        if (get_model_directory(name) / CARD_FILE).exists():
            raise FollowcamError(
                f"There is a model called {name}. To replace it, add --name {name}."
            )
    card = import_model(file, name, names)
    click.echo(f"Added {name}, in the layout {card.layout}, which knows {', '.join(card.labels)}.")
    click.echo(f"Use it with `detector: {{model: {name}}}` in the settings, or --model {name}.")
