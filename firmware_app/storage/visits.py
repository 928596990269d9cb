"""The stored record of a visit, and the HTTP API's descriptions of visits and videos."""

import contextlib
from datetime import datetime, timedelta, timezone
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from firmware_app.files import save_private_file
from firmware_app.storage.recordings import Recordings


class VisitRecord(BaseModel):
    """The JSON file of one visit."""

    version: Literal[1] = 1
    label: str | None = Field(default=None, alias="class")
    start: datetime
    seconds: float = Field(default=0, ge=0, le=1e9)  # saved periodically, in case of a crash

    def save(self, recordings: Recordings, name: str) -> None:
        content = self.model_dump_json(by_alias=True).encode()
        save_private_file(recordings.get_path(name, "json"), content)

    def to_json(self, recordings: Recordings, name: str) -> dict[str, Any]:
        end = self.start + timedelta(seconds=self.seconds)
        exists = {suffix: recordings.get_path(name, suffix).exists() for suffix in ("jpg", "mp4")}
        return {
            "id": name,
            "class": self.label,
            "start": _format_timestamp(self.start),
            "end": None if recordings.is_open(name) else _format_timestamp(end),
            "seconds": round(self.seconds, 1),
            "picture": f"/api/visits/{name}/picture.jpg" if exists["jpg"] else None,
            "clip": f"/api/visits/{name}/clip.mp4" if exists["mp4"] else None,
        }


def _format_timestamp(timestamp: datetime) -> str:
    return timestamp.isoformat(timespec="milliseconds")


def _parse_start_time(name: str) -> datetime:
    with contextlib.suppress(ValueError):
        return datetime.strptime(name[9:], "%Y%m%dT%H%M%SZ").replace(tzinfo=timezone.utc)
    return datetime.fromtimestamp(0, timezone.utc)


def describe_visit(recordings: Recordings, name: str) -> dict[str, Any]:
    """An entry of `/api/visits`. If the record is damaged, it still links the image and clip."""
    record = VisitRecord(start=_parse_start_time(name))
    with contextlib.suppress(OSError, ValidationError):
        record = VisitRecord.model_validate_json(recordings.get_path(name, "json").read_bytes())
    return record.to_json(recordings, name)


def describe_video(recordings: Recordings, name: str) -> dict[str, Any]:
    """An entry of `/api/recordings`."""
    suffix = "mkv" if recordings.get_path(name, "mkv").exists() else "mp4"
    size_bytes = 0
    with contextlib.suppress(OSError):
        size_bytes = recordings.get_path(name, suffix).stat().st_size
    return {
        "id": name,
        "start": _format_timestamp(_parse_start_time(name)),
        "bytes": size_bytes,
        "video": f"/api/recordings/{name}/video.{suffix}",
    }
