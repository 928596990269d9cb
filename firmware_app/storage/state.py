"""The versioned JSON files in `state_dir`, its access token and its exclusive lock."""

import contextlib
import fcntl
import itertools
import json
import os
import secrets
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, JsonValue, TypeAdapter, ValidationError, model_validator

from firmware_app.control.settings import Preset
from firmware_app.errors import FollowcamError
from firmware_app.files import create_private_directory, save_private_file
from firmware_app.framing.zone_map import PresetsAndZones

Model = TypeVar("Model", bound=BaseModel)
_MAX_FILE_BYTES = 1 << 20


class OperatorState(BaseModel):
    """operator.json: what the operator has set. The field names are its keys."""

    version: Literal[2] = 2
    paused: bool = False
    places: PresetsAndZones = PresetsAndZones()
    paused_view: Preset | None = None  # the digital head's crop while paused

    @model_validator(mode="before")
    @classmethod
    def _migrate_version_1(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("version", 1) == 1 and "places" not in values:
            return values | {"version": 2, "places": migrate_home_preset(values.get("home_deg"))}
        return values


def migrate_home_preset(home_deg: Any) -> PresetsAndZones:
    """Convert `home_deg`, from the formats whose only preset was home."""
    pair = TypeAdapter(tuple[float, float] | None).validate_python(home_deg)
    return PresetsAndZones(presets={"home": Preset.from_pose(*pair)} if pair else {})


class Preference(BaseModel):
    """One setting that was changed on the web page."""

    value: JsonValue
    written: JsonValue  # the settings file's value at the time of the change


class SavedPreferences(BaseModel):
    """preferences.json: the changes by dotted setting name."""

    version: Literal[1] = 1
    changes: dict[str, Preference] = {}


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_FILE_BYTES)


def check_file_version(path: Path, max_version: int) -> None:
    """Raise if `path` is a JSON file whose version is above `max_version`."""
    is_later = False
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
        is_later = json.loads(_read_bytes(path))["version"] > max_version
    if is_later:
        raise FollowcamError(
            f"{path} is from a later release, and is not modified. Upgrade followcam, or delete it."
        )


class StoredFile(Generic[Model]):
    """A versioned JSON file, validated by `model`. An unreadable one is never overwritten."""

    def __init__(self, path: Path, model: type[Model]) -> None:
        self.path = path
        self._model = model

    def check_version_supported(self) -> None:
        """Raise if the file's version is later than the model's."""
        check_file_version(self.path, self._model.model_fields["version"].default)

    def read(self) -> Model | None:
        """Return None if the file is absent. Raise if it is unreadable or invalid."""
        try:
            return self._model.model_validate_json(_read_bytes(self.path).decode("utf-8-sig"))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            problem = f"cannot be read: {error.strerror}. Check its owner"
        except (ValidationError, UnicodeError):
            self.check_version_supported()
            problem = "is damaged, and will be renamed"
        raise FollowcamError(f"{self.path} {problem}.")

    def write(self, value: Model) -> None:
        """Replace the file atomically. An unreadable one is first renamed to NAME.damaged-N."""
        try:
            self.read()
        except FollowcamError:
            self.check_version_supported()
            names = (self.path.with_suffix(f".damaged-{n}") for n in itertools.count(1))
            self.path.rename(next(name for name in names if not name.exists()))
        save_private_file(self.path, value.model_dump_json(indent=1).encode())


class StateDir(NamedTuple):
    """The paths and files in `state_dir`."""

    path: Path

    @property
    def calibration(self) -> Path:
        return self.path / "calibration.json"

    @property
    def recordings(self) -> Path:
        return self.path / "recordings"

    @property
    def operator(self) -> StoredFile[OperatorState]:
        return StoredFile(self.path / "operator.json", OperatorState)

    @property
    def preferences(self) -> StoredFile[SavedPreferences]:
        return StoredFile(self.path / "preferences.json", SavedPreferences)


class StateLock:
    """An exclusive flock on the directory itself: it needs no space, and ends with the process."""

    def __init__(self, path: Path) -> None:
        self._descriptor = -1
        try:
            create_private_directory(path)
            self._descriptor = os.open(path, os.O_DIRECTORY)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise FollowcamError(
                f"Another followcam is using {path}. Stop it, or control it with `followcam ctl`. "
                "A second camera needs a state_dir of its own."
            ) from None
        except OSError:  # a disk that cannot be used is reported by whatever writes to it
            pass

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = -1


def load_token(state_dir: Path, create: bool) -> str:
    """Read the web API's token. With `create`, generate one if the file is absent or empty."""
    path = state_dir / "token"
    try:
        if create and not (path.exists() and path.read_bytes().strip()):
            save_private_file(path, f"{secrets.token_urlsafe(24)}\n".encode(), mode=0o600)
        return path.read_text(errors="replace").strip()
    except OSError as error:
        advice = (
            "Check state_dir, or set web.token."
            if create
            else "Start followcam first, and run this as its user or with sudo."
        )
        raise FollowcamError(
            f"Cannot use the token at {path}: {error.strerror}. {advice}"
        ) from None
