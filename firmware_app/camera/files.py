"""Reads video files, images and directories of images."""

import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2

from firmware_app.camera.raw_image import RawImage
from firmware_app.camera.settings import MAX_FRAME_PIXELS
from firmware_app.errors import FollowcamError
from firmware_app.files import open_utf8_alias
from firmware_app.geometry import Image, get_image_size

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".ts", ".webm"}
_IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


class Frame(NamedTuple):
    """A BGR image and its timestamp in seconds."""

    image: Image
    time_s: float


def check_size(width_px: float, height_px: float, source: object) -> None:
    if width_px * height_px > MAX_FRAME_PIXELS:
        raise FollowcamError(
            f"{source} is {width_px:.0f}x{height_px:.0f}, over the limit of 8192x4320. "
            "Scale it down."
        )


def read_image(path: Path) -> Image:
    if not path.is_file():
        raise FollowcamError(f"{path} is not a file. Check the path.")
    try:
        with open_utf8_alias(path) as name:
            image = cv2.imread(name)
    except cv2.error:  # OpenCV's own limit on pixels
        image = None
    if image is None:
        raise FollowcamError(
            f"{path} is not an image, is damaged, or is over 8192x4320. Check the file."
        )
    check_size(*get_image_size(image), path)
    return image


def list_visible_files(directory: Path, suffixes: set[str]) -> list[Path]:
    """List the non-hidden files with `suffixes` in natural sort order: 2.jpg before 10.jpg."""
    paths = (p for p in directory.iterdir() if p.suffix.lower() in suffixes and p.name[0] != ".")
    return sorted(paths, key=lambda p: re.sub(r"\d+", lambda m: m[0].zfill(20), p.name.lower()))


def list_image_paths(directory: Path) -> list[Path]:
    """List the images in `directory`, or in its `img` subdirectory (the OTB layout)."""
    image_directory = directory / "img" if (directory / "img").is_dir() else directory
    if not (paths := list_visible_files(image_directory, _IMAGE_SUFFIXES)):
        raise FollowcamError(f"{directory} has no images. Give an image directory or a video file.")
    return paths


class VideoReader:
    """Iterates over the frames of a video file or an image directory, with timestamps from 0."""

    def __init__(self, path: Path, default_fps: float = 30.0) -> None:
        self.path = path
        self.fps = default_fps
        self._image_paths = list_image_paths(path) if path.is_dir() else []
        self.frame_count = len(self._image_paths)  # for a video, estimated from its duration
        self._reader = None
        if not self._image_paths:
            from firmware_app.camera.decoder import VideoFileReader  # slow to import

            self._reader = VideoFileReader(path, default_fps)
            self.fps = self._reader.fps
            self.frame_count = self._reader.frame_count

    @property
    def is_damaged(self) -> bool:
        """Whether a complete iteration found the video truncated or partly undecodable."""
        return self._reader is not None and self._reader.is_damaged

    def __iter__(self) -> Generator[Frame, None, None]:
        return self._reader.read_frames() if self._reader else self._read_images()

    def read_raw_images(self) -> Iterator[RawImage]:
        """The same frames with no conversion to BGR, for encoding again."""
        if self._reader:
            return self._reader.read_raw_images()
        return (RawImage((image,), time_s=time_s) for image, time_s in self._read_images())

    def _read_images(self) -> Generator[Frame, None, None]:
        shape = None
        for index, path in enumerate(self._image_paths):
            image = read_image(path)
            shape = shape or image.shape
            if image.shape != shape:
                raise FollowcamError(
                    f"{path} is {image.shape[1]}x{image.shape[0]}, but the previous images are "
                    f"{shape[1]}x{shape[0]}. Remove or resize it."
                )
            yield Frame(image, index / self.fps)
