"""The model store: one directory per model, described by its model card."""

import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path
from pydantic import BaseModel, ValidationError

from firmware_app.detection.decode import YoloHead
from firmware_app.detection.exported import Layout
from firmware_app.errors import FollowcamError
from firmware_app.files import save_file

DEFAULT_MODEL = "yolov4-tiny"
EMBEDDER_MODEL = "osnet-x0.25"
EMBEDDER_FILE = "embedder.onnx"
SERVICE_MODELS = Path("/usr/local/share/followcam/models")
CARD_FILE = "model.json"


class NoModelError(FollowcamError):
    """The model has not been built or imported."""


class ModelCard(BaseModel):
    """The contents of model.json: a model's input size, labels and output format."""

    version: Literal[1, 2] = 1  # 2 has a layout
    width_px: int
    height_px: int
    labels: list[str]
    heads: list[YoloHead]
    has_trunk: bool | None = None  # written up to release 0.6, and not used
    layout: Layout | None = None  # set only for an imported model


def get_model_directory(name: str) -> Path:
    root = os.environ.get("FOLLOWCAM_MODELS") or user_cache_path("followcam") / "models"
    return Path(root).expanduser() / name


def find_built_directory(name: str) -> Path:
    """Return the user's model directory, or else the one that `service install` built."""
    user_directory = get_model_directory(name)
    service_directory = SERVICE_MODELS / name
    if os.environ.get("FOLLOWCAM_MODELS") or (user_directory / CARD_FILE).is_file():
        return user_directory
    return service_directory if (service_directory / CARD_FILE).is_file() else user_directory


def find_embedder_path() -> Path | None:
    """Return the user's re-identification model, or else the service's, or else None."""
    directories = [get_model_directory(EMBEDDER_MODEL)]
    if not os.environ.get("FOLLOWCAM_MODELS"):
        directories.append(SERVICE_MODELS / EMBEDDER_MODEL)
    paths = (directory / EMBEDDER_FILE for directory in directories)
    return next((path for path in paths if path.is_file()), None)


def read_card(name: str) -> ModelCard:
    path = find_built_directory(name) / CARD_FILE
    if not path.is_file():
        raise NoModelError(f"There is no model in {path.parent}. Run `followcam model build`.")
    try:
        return ModelCard.model_validate_json(path.read_bytes())
    except ValidationError:
        raise FollowcamError(f"{path} is corrupt. Run `followcam model build` again.") from None


def save_model(name: str, card: ModelCard, files: dict[str, bytes]) -> list[Path]:
    """Replace model `name`. Every file is staged first, so a failure leaves the old model."""
    directory = get_model_directory(name)
    staging_directory = directory / ".staging"
    files = files | {CARD_FILE: card.model_dump_json(exclude_none=True).encode()}
    try:
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
        for file_name, content in files.items():
            save_file(staging_directory / file_name, content)
        with _defer_signals():
            _commit_files(staging_directory, list(files))
    except OSError as error:
        raise FollowcamError(
            f"Cannot save the model in {directory}: {error.strerror}. "
            "Check the free space and the permissions, or set $FOLLOWCAM_MODELS."
        ) from None
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    return [directory / file_name for file_name in files]


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Defer termination signals. With a mask, the runtimes' threads would receive them instead."""
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _commit_files(staging_directory: Path, file_names: list[str]) -> None:
    """The card is removed first and renamed last, so a power cut here leaves no mixed model."""
    directory = staging_directory.parent
    for stale in (directory / CARD_FILE, *directory.glob("int8.*"), *directory.glob("float.*")):
        stale.unlink(missing_ok=True)
    for file_name in file_names:
        (staging_directory / file_name).replace(directory / file_name)
