"""Options that several commands share."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from firmware_app.errors import FollowcamError

Callback = TypeVar("Callback", bound=Callable[..., Any])
FILE = click.Path(dir_okay=False, path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


class OutputFile(click.Path):
    """An output path: new, empty, or an existing file with this type's suffix or signature."""

    def __init__(self, kind: str, suffixes: str, signature: bytes | None = None) -> None:
        super().__init__(dir_okay=False, readable=False, path_type=Path)
        self._kind = kind
        self._suffixes = suffixes.split()
        self._signature = signature

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path: Any = super().convert(value, param, ctx)
        if path.is_file() and path.resolve().suffix.lower() not in self._suffixes:
            with path.open("rb") as file:
                header = file.read(64)
            if header and not (self._signature and header.startswith(self._signature)):
                message = f"{path} is not {self._kind}, and would be overwritten. Use another name."
                self.fail(message, param, ctx)
        return path


CSV_OUTPUT = OutputFile("a CSV file", ".csv", b"frame,time_s,")
VIDEO_OUTPUT = OutputFile("a video", ".avi .m4v .mkv .mov .mp4")
PLOT_OUTPUT = OutputFile("a plot", ".eps .jpeg .jpg .pdf .png .svg .tif .tiff .webp", b"\x89PNG")
JPEG_OUTPUT = OutputFile("a JPEG image", ".jpeg .jpg", b"\xff\xd8\xff")
IDENTITY_OUTPUT = OutputFile("an identity file", "", b'{"format":"followcam-identity"')

config = click.option(
    "--config", "-c", type=FILE, required=True, envvar="FOLLOWCAM_CONFIG", help="The YAML settings."
)
optional_config = click.option(
    "--config", "-c", type=FILE, envvar="FOLLOWCAM_CONFIG", help="The daemon's YAML settings."
)
darknet_directory = click.option(
    "--from", "directory", type=EXISTING_DIRECTORY, help="Read the model files here, not online."
)


def create_choice(*values: str) -> click.Choice[str]:
    """Create a parameter type that accepts one of `values`, in any case."""
    return click.Choice(values, case_sensitive=False)


def _parse_box(_context: Any, _option: Any, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        numbers = tuple(map(float, re.findall(r"[^\s,;()\[\]]+", text)))
        x, y, w, h = numbers
    except ValueError:
        raise click.BadParameter("give four numbers, as in 120,80,40,100.") from None
    if not math.isfinite(x + y + w + h) or min(w, h) <= 0:
        raise click.BadParameter("the width and height must be above 0, as in 120,80,40,100.")
    return numbers


box = click.option(
    "--box", metavar="X,Y,W,H", callback=_parse_box, help="The subject's box, in 0-based pixels."
)
identity = click.option(
    "--identity", type=EXISTING_FILE, help="Follow only the subject in this file from `enroll`."
)
classes = click.option(
    "--class", "classes", multiple=True, metavar="NAME", help="The class to track. May be repeated."
)
fps = click.option(
    "--fps",
    type=click.FloatRange(0.1, 1000),
    default=30.0,
    help="The frame rate of a directory of images.",
)


def _validate_name(_context: Any, _option: Any, name: str | None) -> str | None:
    from firmware_app.config.section import validate_safe_name

    try:
        return name and validate_safe_name(name)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


def create_name_option(
    flag: str, default: str | None, help_text: str
) -> Callable[[Callback], Callback]:
    """Create an option whose value must be safe in a path or a unit name."""
    return click.option(flag, default=default, callback=_validate_name, help=help_text)


def _identify_file(path: Path) -> object:
    """Return a key that is equal for all names of a file, such as links and case variants."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()


def check_output_paths(source: Path | None, *outputs: Path | None) -> None:
    """Raise if an output is `source`, an image in that directory, or another output."""
    from firmware_app.camera.files import list_image_paths

    inputs = list_image_paths(source) if source and source.is_dir() else [source]
    used_files = {_identify_file(path) for path in inputs if path}
    for path in filter(None, outputs):
        if (key := _identify_file(path)) in used_files:
            raise FollowcamError(
                f"{path} is an input or is named twice, and would be overwritten. "
                "Give each output its own name."
            )
        used_files.add(key)
