"""The identity file: versioned JSON, readable only by its owner. No error quotes its content."""

import base64
import json
import struct
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, ValidationError

from firmware_app.association.descriptor import Descriptor, compute_descriptor
from firmware_app.association.identity import Identity
from firmware_app.detection.embedder import EMBEDDING_SIZE
from firmware_app.errors import FollowcamError
from firmware_app.files import create_private_directory, save_file
from firmware_app.framing.settings import TargetSettings
from firmware_app.geometry import Box, Floats, Image, get_image_bounds
from firmware_app.images import from_jpeg, to_png

FILE_MODE = 0o600
DIRECTORY_MODE = 0o700
_FORMAT = "followcam-identity"
VERSION = 1
_MAX_FILE_BYTES = 1 << 20
_MAX_IMAGE_SIDE_PX = 512
_Coordinate = Annotated[float, Field(ge=-1000, le=1000)]
_Length = Annotated[float, Field(ge=0.001, le=1000)]
_Logarithm = Annotated[float, Field(ge=0, le=10)]


class _StoredIdentity(BaseModel):
    """The file's keys. The image is PNG, and vectors are little-endian float32."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    label: str | None = Field(max_length=100)
    framing: tuple[_Coordinate, _Coordinate, _Length, _Length]
    image: Base64Bytes = Field(min_length=24)
    box: tuple[_Coordinate, _Coordinate, _Length, _Length]
    side_fraction: float = Field(ge=0.0001, le=10)
    illumination: tuple[_Logarithm, _Logarithm, _Logarithm, _Logarithm]
    descriptors: list[tuple[Base64Bytes, Base64Bytes, Base64Bytes]] = Field(min_length=1)
    embeddings: list[Base64Bytes]


def _encode_vector(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def encode_identity(identity: Identity, **extra_fields: str) -> bytes:
    fields = {
        "format": _FORMAT,
        "version": VERSION,
        **extra_fields,
        **identity._asdict(),
        "image": base64.b64encode(to_png(identity.image)).decode(),
        "descriptors": [list(map(_encode_vector, each)) for each in identity.descriptors],
        "embeddings": list(map(_encode_vector, identity.embeddings)),
    }
    return json.dumps(fields, separators=(",", ":"), default=float).encode() + b"\n"


def _decode_vector(content: bytes, size: int, key: str) -> Floats:
    if len(content) != 4 * size:
        raise ValueError(f"{key}: a vector has {len(content) / 4:g} numbers, not {size}")
    vector: Floats = np.frombuffer(content, "<f4").astype(np.float32)
    if not (np.abs(vector) <= 1.01).all():
        raise ValueError(f"{key}: a vector has a number that is not finite, or not from -1 to 1")
    return vector


def _decode_image(png: bytes) -> Image:
    """The size in the PNG header is checked first, since a small file can declare a huge image."""
    if not png.startswith(b"\x89PNG") or max(struct.unpack(">II", png[16:24])) > _MAX_IMAGE_SIDE_PX:
        raise ValueError(f"image: it is not a PNG of up to {_MAX_IMAGE_SIDE_PX} pixels a side")
    try:
        return from_jpeg(png)
    except FollowcamError:
        raise ValueError("image: it cannot be decoded") from None


def _build_identity(stored: _StoredIdentity) -> Identity:
    image, box = _decode_image(stored.image), Box(*stored.box)
    if min(box.intersection(get_image_bounds(image)).size) < 1:
        raise ValueError("box: it is outside the image")
    sizes = [vector.size for vector in compute_descriptor(image, box)]
    descriptors = tuple(
        Descriptor(*map(_decode_vector, vectors, sizes, ["descriptors"] * len(sizes)))
        for vectors in stored.descriptors
    )
    if not all(each.colour.sum() > 0 for each in descriptors):
        raise ValueError("descriptors: a colour histogram is empty")
    return Identity(
        stored.label,
        Box(*stored.framing),
        image,
        box,
        stored.side_fraction,
        stored.illumination,
        descriptors,
        tuple(_decode_vector(each, EMBEDDING_SIZE, "embeddings") for each in stored.embeddings),
    )


def read_fields(path: Path, description: str) -> dict[str, Any]:
    """Read the JSON of an identity file of a supported version. Errors call it `description`."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FollowcamError(
            f"Cannot read {description}: {error.strerror}. Check the path and the file's owner."
        ) from None
    if len(content) > _MAX_FILE_BYTES:
        raise FollowcamError(f"{description} is over an identity's limit of 1 MB. Check the path.")
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        if _FORMAT.encode() in content[:64]:
            raise _create_damage_error(description, "it is not complete JSON") from None
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise FollowcamError(
            f"{description} is not an identity file. Create one with `followcam enroll`."
        )
    version = fields.get("version")
    if isinstance(version, int) and version > VERSION:
        raise FollowcamError(
            f"{description} has version {version}, from a later release. Upgrade followcam."
        )
    if version != VERSION:
        raise _create_damage_error(description, "its version is missing or invalid")
    return fields


def _create_damage_error(description: str, cause: str) -> FollowcamError:
    return FollowcamError(f"{description} is damaged ({cause}). Enroll the subject again.")


def decode_identity(fields: dict[str, Any], description: str) -> Identity:
    try:
        return _build_identity(_StoredIdentity.model_validate(fields))
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = f"{first_error['loc'][0]}: {first_error['msg']}"
    except ValueError as error:
        cause = str(error)
    raise _create_damage_error(description, cause)


def load_identity(path: Path, description: str | None = None) -> Identity:
    """Errors call the file `description`, by default its path."""
    description = description or str(path)
    return decode_identity(read_fields(path, description), description)


def load_target_identity(target: TargetSettings, description: str | None = None) -> Identity | None:
    """Load `target.identity`, if it is set."""
    if target.identity and target.box:
        raise FollowcamError("Both box and identity select the subject. Give only one of them.")
    return load_identity(target.identity, description) if target.identity else None


def save_identity(path: Path, identity: Identity) -> None:
    """Write a user-specified file atomically. Its temporary file is also private."""
    create_private_directory(path.resolve().parent, DIRECTORY_MODE)
    save_file(path, encode_identity(identity), FILE_MODE)
