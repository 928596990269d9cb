"""The settings that the web page can change, stored apart from the user's settings file."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from firmware_app.config.section import validate_section
from firmware_app.detection.labels import resolve_labels
from firmware_app.errors import FollowcamError, suggest_names
from firmware_app.framing.profiles import PROFILES
from firmware_app.settings import Settings, apply_changes
from firmware_app.storage.state import Preference, SavedPreferences, StateDir

log = logging.getLogger(__name__)
_PROFILE_KEYS = "target.class", "target.moving_only", "framing.shot", "framing.tightness"
_EDITABLE_KEYS = ("profile", *_PROFILE_KEYS, "record.video")


def _get_editable_values(settings: Settings) -> dict[str, Any]:
    sections = settings.model_dump(
        mode="json", by_alias=True, include={"profile", "target", "framing", "record"}
    )
    pairs = (name.partition(".")[::2] for name in _EDITABLE_KEYS)
    values = (sections[section][key] if key else sections[section] for section, key in pairs)
    return dict(zip(_EDITABLE_KEYS, values, strict=True))


def _get_baselines(base: Settings) -> dict[str, Any]:
    """The values in `base` that must stay the same for each saved change to apply.

    A class also depends on the model, since one that the detector lacks would prevent startup.
    """
    values = _get_editable_values(base)
    detector = [base.detector.enabled, base.detector.model]
    return values | {name: [values[name], *detector] for name in ("profile", "target.class")}


def _drop_none(changes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in changes.items() if value is not None}


class Preferences:
    """Overrides of the settings file. Each applies until the file's value for it changes."""

    def __init__(self, load: Callable[[dict[str, Any]], Settings]) -> None:
        """`load` reads the settings file, and applies the changes that it gets by dotted name."""
        self._load = load
        self._lock = threading.Lock()
        self.values: dict[str, Any] = {}
        self.on_change: Callable[[], None] = lambda: None

    def load_settings(self) -> Settings:
        """Read the settings file, and apply the saved changes unless they are invalid."""
        with self._lock:  # or `values` could overwrite those of a concurrent change
            base = self._load({})
            try:
                settings = self._apply_changes(base, self._load_saved_changes(base))
            except FollowcamError as error:
                log.warning("The settings that were made on the page are not used. %s", error)
                settings = self._apply_changes(base, {})
            self.values = _get_editable_values(settings)
        return settings

    def update_values(self, changes: dict[str, Any], labels: tuple[str, ...]) -> None:
        """Validate and save `changes`. None restores the file's value; a profile sets defaults."""
        for name in changes.keys() - _EDITABLE_KEYS:
            raise FollowcamError(
                f"{name} cannot be changed here. {suggest_names(name, _EDITABLE_KEYS)}"
            )
        validate_section(Settings, apply_changes({}, _drop_none(changes)))
        with self._lock:
            base = self._load({})
            if changes.keys() == {"framing.shot"} and base.framing.size:
                raise FollowcamError(
                    "framing.size in the settings file overrides the shot. Remove it there first."
                )
            resets = self._build_profile_resets(changes["profile"]) if "profile" in changes else {}
            merged = _drop_none(self._load_saved_changes(base, is_lenient=True) | resets | changes)
            settings = self._apply_changes(base, merged)
            if settings.target.classes and not (labels or base.target.classes):
                raise FollowcamError(
                    "target.class needs the detector. Run `followcam model build`."
                )
            resolve_labels(settings.target.classes if labels else (), labels)
            self._save_changes(base, merged)
            self.values = _get_editable_values(settings)
        self.on_change()

    def _build_profile_resets(self, profile: str | None) -> dict[str, Any]:
        """Changes that clear the page's values, and override the file's where `profile` has one."""
        resets: dict[str, Any] = dict.fromkeys(_PROFILE_KEYS)
        if profile is None:
            return resets
        defaults = _get_editable_values(validate_section(Settings, {"profile": profile}))
        effective = _get_editable_values(self._load({"profile": profile}))
        sections = PROFILES[defaults["profile"]]
        for name in _PROFILE_KEYS:
            section, _, key = name.partition(".")
            if key in sections.get(section, ()) and effective[name] != defaults[name]:
                resets[name] = defaults[name]
        return resets

    def _apply_changes(self, base: Settings, changes: dict[str, Any]) -> Settings:
        """Apply `changes`, but keep `base`'s camera and gimbal, to keep the calibration valid."""
        camera = base.effective_camera
        camera = camera.model_copy(update={"width": camera.width})  # marks it as explicitly set
        settings = self._load(changes) if changes else base
        return settings.model_copy(update={"camera": camera, "gimbal": base.gimbal})

    def _load_saved_changes(self, base: Settings, is_lenient: bool = False) -> dict[str, Any]:
        try:
            saved = StateDir(base.state_dir).preferences.read() or SavedPreferences()
        except FollowcamError:
            if not is_lenient:
                raise
            return {}
        baselines = _get_baselines(base)
        return {
            name: change.value
            for name, change in saved.changes.items()
            if name in baselines and change.written == baselines[name]
        }

    def _save_changes(self, base: Settings, changes: dict[str, Any]) -> None:
        baselines = _get_baselines(base)
        saved = {
            name: Preference(value=value, written=baselines[name])
            for name, value in changes.items()
        }
        try:
            StateDir(base.state_dir).preferences.write(SavedPreferences(changes=saved))
        except OSError as error:
            raise FollowcamError(
                f"Cannot save preferences.json: {error.strerror}. Check the disk."
            ) from None
