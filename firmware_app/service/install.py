"""`followcam service install`: user, settings, model, compiled code and unit."""

import grp
import os
import pwd
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from firmware_app.config.reader import ConfigFile
from firmware_app.detection.build.reid_builder import try_build_embedder
from firmware_app.detection.store import (
    CARD_FILE,
    DEFAULT_MODEL,
    EMBEDDER_MODEL,
    SERVICE_MODELS,
)
from firmware_app.errors import FollowcamError
from firmware_app.files import PACKAGE_DATA_DIRECTORY, save_file
from firmware_app.settings import load_settings

_USER = "followcam"
_UNIT = "followcam@.service"
_DEVICE_GROUPS = ("audio", "dialout", "gpio", "i2c", "video", "render")


def _run_command(*command: str, env: dict[str, str] | None = None, user: str | None = None) -> None:
    groups: list[str] | None = [] if user else None
    try:
        subprocess.run(
            command, check=True, env=env, cwd="/", user=user, group=user, extra_groups=groups
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise FollowcamError(
            f"{command[0]} failed: {error}. Fix that, and run this again."
        ) from None


def render_unit(python: str) -> str:
    """The shipped unit, for this installation of Python and the groups that exist here."""
    groups = {group.gr_name for group in grp.getgrall()}
    quoted = '"{}"'.format(re.sub(r'(["\\])', r"\\\1", python).replace("%", "%%"))
    text = (PACKAGE_DATA_DIRECTORY / "systemd" / _UNIT).read_text()
    text = text.replace("/opt/followcam/bin/followcam", f"{quoted} -m firmware_app")
    return text.replace(
        " ".join(_DEVICE_GROUPS), " ".join(name for name in _DEVICE_GROUPS if name in groups)
    )


def _check_machine() -> None:
    if os.geteuid():
        raise FollowcamError("Installing the service needs root. Run it with sudo.")
    paths = Path(sys.prefix), Path(sys.executable).resolve(), Path(__file__).resolve()
    if home_path := next((path for path in paths if path.parts[1] in ("home", "root")), None):
        raise FollowcamError(
            f"The service cannot read {home_path}, which is in a home directory. In a clone, run "
            "`sudo PYTHON=/usr/bin/python3 ./install --prefix /opt/followcam all`, naming a Python "
            "3.10 to 3.14 elsewhere, and then run this with /opt/followcam/bin/followcam."
        )


def _render_settings(name: str, config: Path | None) -> bytes:
    if config:
        load_settings(config)
    text = ConfigFile(config or PACKAGE_DATA_DIRECTORY / "config/followcam.yaml").text
    # The service can write nowhere else, and commands run from a shell must use the same directory.
    stripped = re.sub(r"(?im)^state[_ -]dir\s*:.*\n?", "", text).rstrip()
    return f"{stripped}\nstate_dir: /var/lib/followcam/{name}\n".encode()


def _create_service_directory(path: Path, mode: int, owner: str | None) -> None:
    """Create `path` as systemd would, which does so only at the service's first start."""
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(mode)
    if owner and path.stat().st_uid == 0:
        _run_command("chown", "-R", f"{owner}:{owner}", f"{path}/")


def _compile_kernels(cache: Path, user: str | None) -> None:
    """Fill `cache` as `user`, who must own it. Root must load no code from there."""
    _create_service_directory(cache, 0o755, user)
    # numba notices a change to a kernel's own file, but not to those of the kernels that it calls.
    _run_command("find", f"{cache}/", "-mindepth", "1", "-delete", user=user)
    env = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    _run_command(sys.executable, "-m", "firmware_app.service.warm_up", env=env, user=user)


def install_service(
    name: str, config: Path | None, darknet: Path | None, root: Path
) -> Iterator[str]:
    """Install followcam@`name`, and yield progress lines. If `root` is not /, only write files."""
    umask = os.umask(0o022)  # the service must read the files, whatever root's umask is
    try:
        yield from _install_files(name, config, darknet, root.absolute())
    finally:
        os.umask(umask)


def _install_files(
    name: str, config: Path | None, darknet: Path | None, root: Path
) -> Iterator[str]:
    is_system_root = root.resolve() == Path("/")
    user = _USER if is_system_root else None
    settings = root / f"etc/followcam/{name}.yaml"
    text = _render_settings(name, config)
    if is_system_root:
        _check_machine()
        if _USER not in {entry.pw_name for entry in pwd.getpwall()}:
            options = "--home-dir /var/lib/followcam --shell /usr/sbin/nologin"
            _run_command("useradd", "--system", "--user-group", *options.split(), _USER)
            yield f"Created the user {_USER}."
    if settings.exists() or settings.is_symlink():
        yield f"Kept {settings} as it is."
    else:
        save_file(settings, text, mode=0o640)  # it may hold passwords
        if is_system_root:
            shutil.chown(settings, "root", _USER)
        yield f"Wrote {settings}."
    # Created now, so that what `sudo followcam calibrate` saves there belongs to the service.
    _create_service_directory(root / "var/lib/followcam", 0o755, None)
    _create_service_directory(root / "var/lib/followcam" / name, 0o750, user)
    unit = root / "etc/systemd/system" / _UNIT
    save_file(unit, render_unit(sys.executable).encode())
    yield f"Wrote {unit}."
    # Outside the service's own directories, so that it cannot change what root has written.
    models = root / SERVICE_MODELS.relative_to("/")
    if not (models / DEFAULT_MODEL / CARD_FILE).exists():
        source = ("--from", str(darknet.absolute())) if darknet else ()
        arguments = "model", "build", "--name", DEFAULT_MODEL, *source
        env = os.environ | {"FOLLOWCAM_MODELS": str(models)}
        _run_command(sys.executable, "-m", "firmware_app", *arguments, env=env)
    mirror = os.environ.get("FOLLOWCAM_MIRROR")
    command = f"sudo followcam service install --name {name}"
    yield try_build_embedder(darknet, mirror, models / EMBEDDER_MODEL, command)
    yield f"The models are in {models}."
    yield "Compiling the tracker, which can take a few minutes."
    _compile_kernels(root / "var/cache/followcam-kernels", user)
    if is_system_root:
        _run_command("systemctl", "daemon-reload")
        _run_command("systemctl", "enable", f"followcam@{name}")
    yield (
        f"Next: edit {settings}, run `sudo followcam calibrate -c {settings}`, then `sudo "
        f"systemctl start followcam@{name}`."
    )
