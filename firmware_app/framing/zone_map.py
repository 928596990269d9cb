"""Presets and zones, which are fixed in the gimbal's pose coordinates."""

from functools import cached_property
from typing import Annotated

from pydantic import Field

from firmware_app.config.section import NormalizedKey, Section
from firmware_app.control.settings import LossSettings, Preset
from firmware_app.errors import FollowcamError, suggest_names
from firmware_app.framing.settings import Zone

MAX_ENTRY_COUNT = 64
Presets = Annotated[dict[NormalizedKey, Preset], Field(max_length=MAX_ENTRY_COUNT)]
Zones = Annotated[dict[NormalizedKey, Zone], Field(max_length=MAX_ENTRY_COUNT)]
_Direction = tuple[float, float]  # pan and tilt


class PresetsAndZones(Section):
    """Presets and zones by name, as they are configured or stored."""

    presets: Presets = Field(default={})
    zones: Zones = Field(default={})


def _contains_direction(zone: Zone, direction_deg: _Direction, margin_deg: float = 0.0) -> bool:
    """Pan is compared modulo 360 degrees."""
    left, right = zone.pan_deg
    low, high = zone.tilt_deg
    is_pan_inside = (direction_deg[0] - left + margin_deg) % 360 <= right - left + 2 * margin_deg
    return is_pan_inside and low - margin_deg <= direction_deg[1] <= high + margin_deg


class ZoneMap:
    """The presets and zones in effect. It is immutable, so other threads may read it."""

    def __init__(
        self, configured: PresetsAndZones, saved: PresetsAndZones, loss: LossSettings
    ) -> None:
        """An entry that an operator has `saved` overrides the `configured` one of that name."""
        self._configured = configured
        self.saved = saved
        self._loss = loss
        presets = configured.presets | saved.presets
        home = presets.get("home") or Preset.from_pose(*loss.home_deg)
        self.presets = {"home": home, "wide": home.model_copy(update={"zoom": 1.0})} | presets
        self.zones = configured.zones | saved.zones
        self.idle_preset = self.presets.get(loss.preset or "home", home)

    @property
    def json_fields(self) -> dict[str, object]:
        """The body of `/api/room`."""
        entries = PresetsAndZones.model_construct(presets=self.presets, zones=self.zones)
        saved_names = {kind: list(saved) for kind, saved in self.saved}
        return entries.model_dump() | {"saved": saved_names}

    @cached_property
    def fault(self) -> str | None:
        """An error message if a zone or `loss.preset` refers to a missing preset."""
        references = {f"The zone {name}": zone.preset for name, zone in self.zones.items()}
        for owner, preset in (references | {"loss.preset": self._loss.preset}).items():
            if preset and preset not in self.presets:
                return f"{owner} needs a preset called {preset}. Save it, or name another."
        return None

    def get_preset(self, name: str) -> Preset:
        if name not in self.presets:
            raise FollowcamError(f"There is no preset {name}. {suggest_names(name, self.presets)}")
        return self.presets[name]

    def is_direction_allowed(self, direction_deg: _Direction) -> bool:
        """Whether a subject may be acquired at `direction_deg`."""
        zones = self.zones.values()
        kinds = {zone.kind for zone in zones if _contains_direction(zone, direction_deg)}
        is_limited = any(zone.kind == "take" for zone in zones)
        return "never" not in kinds and bool(kinds or not is_limited)

    def is_direction_excluded(self, direction_deg: _Direction) -> bool:
        """Whether `direction_deg` is in a `never` zone, where no subject is tracked."""
        zones = (zone for zone in self.zones.values() if zone.kind == "never")
        return any(_contains_direction(zone, direction_deg) for zone in zones)

    def find_zone_preset(
        self, direction_deg: _Direction, current_name: str | None, hysteresis_deg: float
    ) -> str | None:
        """The preset of the fixed zone at `direction_deg`, with hysteresis for `current_name`."""
        names = [
            zone.preset
            for zone in self.zones.values()
            if zone.preset in self.presets
            and _contains_direction(
                zone, direction_deg, hysteresis_deg * (zone.preset == current_name)
            )
        ]
        return current_name if current_name in names else next(iter(names), None)

    def replace_entry(self, kind: str, name: str, entry: Preset | Zone | None) -> "ZoneMap":
        """A copy with `entry` saved, or deleted if it is None. `kind` is "presets" or "zones"."""
        entries = dict(getattr(self.saved, kind))
        if entry:
            entries[name] = entry
        elif not entries.pop(name, None):
            advice = "It comes from the settings." if name in getattr(self, kind) else ""
            raise FollowcamError(
                f"{name} is not among the saved {kind}. {advice or suggest_names(name, entries)}"
            )
        if len(entries) > MAX_ENTRY_COUNT:
            raise FollowcamError(f"There are {MAX_ENTRY_COUNT} saved {kind} already. Delete one.")
        updated = ZoneMap(
            self._configured, self.saved.model_copy(update={kind: entries}), self._loss
        )
        if updated.fault and not self.fault:
            raise FollowcamError(updated.fault)
        return updated
