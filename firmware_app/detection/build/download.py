"""Downloads a file and verifies its size and SHA-256 checksum."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from pydantic import BaseModel
from tqdm import tqdm

from firmware_app.errors import FollowcamError
from firmware_app.files import replace_atomically

_TIMEOUT_S = 10
_CHUNK_BYTES = 1 << 18


class DownloadError(FollowcamError):
    """A download failed, or its checksum did not match."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason}. Try again, or copy the files here and run "
            "`followcam model build --from DIR`."
        )
        self.reason = reason


class RemoteFile(BaseModel):
    """A file's URL, with its expected size and checksum."""

    url: str
    size_bytes: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def matches(self, path: Path) -> bool:
        return (
            path.is_file()
            and path.stat().st_size == self.size_bytes
            and hashlib.sha256(path.read_bytes()).hexdigest() == self.sha256
        )


def download_file(remote: RemoteFile, directory: Path, mirror: str | None = None) -> None:
    """Download `remote` into `directory` atomically: a failure leaves no partial file."""
    if remote.matches(directory / remote.name):
        return
    url = f"{mirror.rstrip('/')}/{remote.name}" if mirror else remote.url
    with replace_atomically(directory / remote.name) as temporary_path:
        try:
            with (
                urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response,
                temporary_path.open("wb") as file,
                tqdm(
                    desc=remote.name, total=remote.size_bytes, unit="B", unit_scale=True
                ) as progress,
            ):
                while file.tell() <= remote.size_bytes and (chunk := response.read(_CHUNK_BYTES)):
                    progress.update(file.write(chunk))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise DownloadError(f"Cannot download {url}: {error}") from error
        if not remote.matches(temporary_path):
            raise DownloadError(f"{url} has the wrong size or SHA-256 checksum")
