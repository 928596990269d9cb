"""File helpers: package data, atomic writes, private permissions and non-UTF-8 names."""

import errno
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from firmware_app.errors import FollowcamError

# Holds links to the checkout's models/, config/ and systemd/, which become copies in a wheel.
PACKAGE_DATA_DIRECTORY = Path(__file__).parent / "shipped"
# These modes match the systemd unit's umask.
PRIVATE_FILE_MODE = 0o640
_PRIVATE_DIRECTORY_MODE = 0o750
_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def read_text(path: Path, max_mb: int) -> str:
    """Read at most `max_mb` of UTF-8. The size is counted, since pipes and devices report 0."""
    with path.open("rb") as file:
        content = file.read((max_mb << 20) + 1)
    if len(content) > max_mb << 20:
        raise FollowcamError(f"{path} is over the limit of {max_mb} MB. Check the path.")
    return content.decode("utf-8-sig", errors="replace")


@contextmanager
def replace_atomically(path: Path, mode: int = 0o644) -> Iterator[Path]:
    """Yield a temporary path. On success it is synced and renamed to `path`, else deleted."""
    if path.exists() and not path.is_file():  # /dev/null, or a pipe: write into it, not over it
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".followcam-", suffix=path.suffix)
    temporary_path = Path(name)
    try:
        yield temporary_path
        os.fchmod(descriptor, mode)
        if not mode & stat.S_IROTH:  # keep it readable for the user who ran sudo
            _inherit_owner(descriptor, path.parent.stat())
        os.fsync(descriptor)
        temporary_path.replace(path)
    finally:
        os.close(descriptor)
        temporary_path.unlink(missing_ok=True)


def save_file(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Write a user-specified output atomically. `path` may be a symlink or a pipe."""
    with replace_atomically(path, mode) as temporary_path:
        temporary_path.write_bytes(content)


def save_private_file(path: Path, content: bytes, mode: int = PRIVATE_FILE_MODE) -> None:
    """Write a state file atomically. A symlink at `path` is replaced, not followed."""
    temporary_name = f".followcam-{secrets.token_hex(8)}"
    with _open_directory(path.parent) as directory_fd:
        try:
            with open(
                os.open(temporary_name, _CREATE_FLAGS, mode, dir_fd=directory_fd), "wb"
            ) as file:
                _inherit_owner(file.fileno(), os.fstat(directory_fd))
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary_name, path.name, src_dir_fd=directory_fd, dst_dir_fd=directory_fd)
        finally:
            with suppress(OSError):
                os.unlink(temporary_name, dir_fd=directory_fd)


def create_private_file(path: Path) -> None:
    """Create an empty private file, and its parents, for incremental writing."""
    with (
        _open_directory(path.parent) as directory_fd,
        open(
            os.open(path.name, _CREATE_FLAGS, PRIVATE_FILE_MODE, dir_fd=directory_fd), "wb"
        ) as file,
    ):
        _inherit_owner(file.fileno(), os.fstat(directory_fd))


def create_private_directory(path: Path, mode: int = _PRIVATE_DIRECTORY_MODE) -> None:
    """Create `path` and any missing parents, with no access for other users.

    An existing directory keeps its mode, since it may be /tmp or a home. What root creates in
    another user's directory is given to that user, and root follows no symlink below it.
    """
    with _open_directory(path, mode):
        pass


@contextmanager
def _open_directory(path: Path, mode: int = _PRIVATE_DIRECTORY_MODE) -> Iterator[int]:
    """Yield a descriptor of `path`, opened one component at a time to prevent symlink races."""
    with ExitStack() as stack:
        try:
            directory_fd = os.open("/", os.O_PATH)
            is_trusted = True
            stack.callback(os.close, directory_fd)
            for name in path.absolute().parts[1:]:
                is_trusted &= not _is_foreign_to_root(os.fstat(directory_fd))
                directory_fd = _open_subdirectory(directory_fd, name, is_trusted, mode)
                stack.callback(os.close, directory_fd)
            yield directory_fd
        except OSError as error:  # report the full path, not only the last component
            raise OSError(error.errno, error.strerror, str(path)) from None


def _open_subdirectory(parent: int, name: str, follow_links: bool, mode: int) -> int:
    """Open `name` under the descriptor `parent`, and create it first if it is missing."""
    try:
        os.mkdir(name, mode, dir_fd=parent)
    except FileExistsError:
        if not follow_links and stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
            cause = f"{name} is a link in another user's directory, which root does not follow"
            raise OSError(errno.ELOOP, cause) from None
        flags = os.O_PATH | os.O_DIRECTORY | (0 if follow_links else os.O_NOFOLLOW)
        return os.open(name, flags, dir_fd=parent)
    directory_fd = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    _inherit_owner(directory_fd, os.fstat(parent))
    return directory_fd


def _is_foreign_to_root(directory: os.stat_result) -> bool:
    """Whether this process runs as root and another user owns `directory`."""
    return os.geteuid() == 0 and directory.st_uid != 0


def _inherit_owner(descriptor: int, directory: os.stat_result) -> None:
    if _is_foreign_to_root(directory):
        with suppress(PermissionError):  # FAT and some network file systems do not support chown
            os.fchown(descriptor, directory.st_uid, directory.st_gid)


def escape_non_utf8(text: str) -> str:
    """Replace each surrogate-escaped byte of a file name with \\xNN, for JSON and display."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _decode_utf8(name: Path | str) -> str | None:
    try:
        return os.fsencode(name).decode()
    except UnicodeDecodeError:
        return None


@contextmanager
def open_utf8_alias(path: Path) -> Iterator[str]:
    """Yield a UTF-8 path to `path`, since any other crashes OpenCV and the model runtimes."""
    if full_name := _decode_utf8(path.absolute()):
        yield full_name
        return
    # Keep the base name if possible, since FFmpeg selects the format by the suffix.
    name = _decode_utf8(path.name)
    descriptor = os.open(path.parent if name else path, os.O_PATH)
    try:
        yield str(Path(f"/proc/self/fd/{descriptor}", name or ""))
    finally:
        os.close(descriptor)
