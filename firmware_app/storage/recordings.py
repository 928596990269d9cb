"""The directory of visits, video segments and run logs.

Each recording has a name, such as 00000012-20270105T201500Z, and files followcam-NAME.SUFFIX.
Names are numbered, because a wall clock without a battery can jump in either direction.
"""

import bisect
import contextlib
import errno
import logging
import math
import os
import re
import shutil
import threading
import time
from pathlib import Path
from typing import BinaryIO, Literal

from firmware_app.errors import FollowcamError
from firmware_app.files import create_private_directory, create_private_file

log = logging.getLogger(__name__)
RecordingKind = Literal["visit", "video", "log"]
NAME_PATTERN = r"\d{8}-\d{8}T\d{6}Z"
# A recording's first suffix in this order gives its kind. Releases up to 0.4.0 wrote Matroska.
_KINDS: dict[str, RecordingKind] = {"json": "visit", "jpg": "visit", "mp4": "video", "mkv": "video"}
_KINDS["run"] = "log"
_FILE_PATTERN = re.compile(rf"followcam-({NAME_PATTERN})\.({'|'.join(_KINDS)})")
_RESERVE_BYTES = 50e6  # left for the rest of the system
_RESCAN_INTERVAL_S = 60.0
_MIN_RETAINED_FRACTION = 0.25
_LOG_INTERVAL_S = 3600.0


class _DeletionLog:
    """Logs the first deletions at once, and later ones as one summary per `_LOG_INTERVAL_S`."""

    def __init__(self, reason: str) -> None:
        self._reason = reason
        self._names: list[str] = []
        self._size_bytes = 0
        self._logged_s = -math.inf

    def add(self, name: str, size_bytes: int) -> None:
        self._names.append(name)
        self._size_bytes += size_bytes

    def flush(self, now_s: float) -> None:
        if self._names and now_s - self._logged_s >= _LOG_INTERVAL_S:
            log.warning(
                "Deleted the oldest recordings %s: %d in all, %.1f MB, up to %s.",
                *(self._reason, len(self._names), self._size_bytes / 1e6, self._names[-1]),
            )
            self._names = []
            self._size_bytes = 0
            self._logged_s = now_s


class Recordings:
    """A thread-safe index of the recordings, which evicts the oldest to stay within `quota_mb`."""

    def __init__(self, directory: Path, quota_mb: float) -> None:
        self._directory = directory
        self.quota_mb = quota_mb
        self._lock = threading.RLock()  # never held during a write, so listing never blocks
        self._sizes: dict[str, int] = {}
        # Each list is sorted, oldest first.
        self._names: dict[RecordingKind, list[str]] = {kind: [] for kind in _KINDS.values()}
        self._open_names: set[str] = set()
        self._total_bytes = 0
        self._sequence_number = 0
        self._scanned_s = -math.inf
        self._eviction_lock = threading.RLock()
        # Deleted for free space, less what has been written since there was last enough of it.
        self._released_bytes = 0
        self._quota_log = _DeletionLog(f"to stay within record.quota_mb ({quota_mb:g} MB)")
        self._space_log = _DeletionLog(f"to keep {_RESERVE_BYTES / 1e6:g} MB of the disk free")

    def get_path(self, name: str, suffix: str) -> Path:
        return self._directory / f"followcam-{name}.{suffix}"

    def is_open(self, name: str) -> bool:
        return name in self._open_names

    def begin_recording(self, start_unix_s: float | None = None) -> str:
        """Return a new name, exempt from eviction until `end_recording`. It writes nothing."""
        with self._lock:
            self._ensure_scanned()
            self._sequence_number += 1
            timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(start_unix_s))
            name = f"{self._sequence_number:08d}-{timestamp}"
            self._open_names.add(name)
            return name

    def create_file(self, name: str, suffix: str) -> BinaryIO:
        create_private_file(path := self.get_path(name, suffix))
        self.update_size(name)
        return path.open("wb", buffering=0)

    def end_recording(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._sync_files(name)
        self.update_size(name)
        self._open_names.discard(name)

    def list_latest(self, kind: RecordingKind, count: int, before: str | None = None) -> list[str]:
        """Up to `count` names that sort before `before`, latest first."""
        with self._lock:
            self._ensure_scanned()
            names = self._names[kind]
            end = bisect.bisect_left(names, before) if before else len(names)
            return names[max(end - count, 0) : end][::-1]

    def has_recording(self, kind: RecordingKind, name: str) -> bool:
        return self.list_latest(kind, 1, f"{name}.") == [name]

    def delete_recording(self, name: str) -> None:
        for suffix in reversed(_KINDS):
            self.get_path(name, suffix).unlink(missing_ok=True)
        self.update_size(name)

    def update_size(self, name: str) -> None:
        """Update the index after the files of `name` have changed."""
        sizes = {}
        for suffix in _KINDS:
            with contextlib.suppress(OSError):
                sizes[suffix] = self.get_path(name, suffix).stat().st_size
        with self._lock:
            self._update_index(name, sizes)

    def run_maintenance(self) -> None:
        """Sync the open recordings and enforce the quota. Call it about once a second."""
        if names := list(self._open_names):
            for name in names:
                self._sync_files(name)
                self.update_size(name)
            self.enforce_quota()
        self.flush_deletion_logs(time.monotonic())

    def enforce_quota(self) -> None:
        """Delete the oldest recordings, for the quota and then for free space.

        Raises ENOSPC if free space stays below `_RESERVE_BYTES`.
        """
        create_private_directory(self._directory)
        with self._eviction_lock:
            self._ensure_scanned()
            # The user may have deleted files since the last scan.
            needs_space = self._is_over_quota or self._get_deficit_bytes()
            if needs_space and time.monotonic() - self._scanned_s > _RESCAN_INTERVAL_S:
                self._scan_directory()
            try:
                while self._is_over_quota and (name := self._find_oldest()):
                    self._evict_recording(name, self._quota_log)
                while deficit_bytes := self._get_deficit_bytes():
                    if not (self._can_release(deficit_bytes) and (name := self._find_oldest())):
                        raise OSError(errno.ENOSPC, "")
                    size_bytes = self._evict_recording(name, self._space_log)
                    with self._lock:
                        self._released_bytes += size_bytes
                with self._lock:
                    self._released_bytes = max(self._released_bytes, 0)
            finally:
                self.flush_deletion_logs(time.monotonic())

    def flush_deletion_logs(self, now_s: float = math.inf) -> None:
        """Log the summaries that are due at `now_s`: by default all of them, for shutdown."""
        with self._eviction_lock:
            self._quota_log.flush(now_s)
            self._space_log.flush(now_s)

    def _evict_recording(self, name: str, deletion_log: _DeletionLog) -> int:
        """Return the size of the deleted files, in bytes."""
        self.update_size(name)
        size_bytes = self._sizes.get(name, 0)
        self.delete_recording(name)
        deletion_log.add(name, size_bytes)
        return size_bytes

    def _get_deficit_bytes(self) -> float:
        return max(_RESERVE_BYTES - shutil.disk_usage(self._directory).free, 0)

    def _can_release(self, deficit_bytes: float) -> bool:
        """Whether deleting `deficit_bytes` would rotate the recordings rather than drain them.

        Space that new recordings reuse is not limited. Space that goes to other programs is, so
        one that keeps filling the disk cannot cause every recording to be deleted.
        """
        with self._lock:
            open_bytes = sum(self._sizes.get(name, 0) for name in list(self._open_names))
            peak_bytes = self._total_bytes + self._released_bytes
            limit_bytes = min(_RESERVE_BYTES, (1 - _MIN_RETAINED_FRACTION) * peak_bytes)
            return deficit_bytes <= min(
                self._total_bytes - open_bytes, limit_bytes - self._released_bytes
            )

    @property
    def _is_over_quota(self) -> bool:
        return self._total_bytes > self.quota_mb * 1e6

    def _find_oldest(self) -> str | None:
        with self._lock:
            oldest = (names[: len(self._open_names) + 1] for names in self._names.values())
            return min(set().union(*oldest) - self._open_names, default=None)

    def _update_index(self, name: str, sizes: dict[str, int]) -> None:
        growth_bytes = sum(sizes.values()) - self._sizes.pop(name, 0)
        self._total_bytes += growth_bytes
        self._released_bytes -= max(growth_bytes, 0)
        kind = next((kind for suffix, kind in _KINDS.items() if suffix in sizes), None)
        if kind:
            self._sizes[name] = sum(sizes.values())
            self._sequence_number = max(self._sequence_number, int(name[:8]))
        for listed_kind, names in self._names.items():
            index = bisect.bisect_left(names, name)
            is_listed = names[index : index + 1] == [name]
            names[index : index + is_listed] = [name] if listed_kind == kind else []

    def _ensure_scanned(self) -> None:
        if self._scanned_s == -math.inf:
            self._scan_directory()

    def _scan_directory(self) -> None:
        found: dict[str, dict[str, int]] = {}
        with contextlib.suppress(OSError), os.scandir(self._directory) as entries:
            for entry in entries:
                if match := _FILE_PATTERN.fullmatch(entry.name):
                    with contextlib.suppress(FileNotFoundError):
                        found.setdefault(match[1], {})[match[2]] = entry.stat().st_size
        with self._lock:
            for name in sorted((found.keys() | self._sizes.keys()) - self._open_names):
                self._update_index(name, found.get(name, {}))
            if self._scanned_s == -math.inf:  # existing files are not new writes
                self._released_bytes = 0
            self._scanned_s = time.monotonic()

    def _sync_files(self, name: str) -> None:
        for suffix in ("mp4", "run"):
            path = self.get_path(name, suffix)
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                os.fsync(file.fileno())


def describe_write_error(error: OSError | FollowcamError, directory: Path) -> str:
    """The fault message for a failed write in `directory`."""
    if isinstance(error, FollowcamError):
        return str(error)
    if error.errno == errno.ENOSPC:
        advice = "Free some space, or lower record.quota_mb."
        return f"The disk of {directory} is full, so nothing is recorded. {advice}"
    return f"Cannot write in {directory}: {error.strerror}. Tracking continues; check the disk."
