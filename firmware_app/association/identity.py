"""An enrolled subject: all that a `TargetTracker` needs to find them again."""

from typing import NamedTuple

from firmware_app.association.descriptor import Descriptor
from firmware_app.geometry import Box, Floats, Image


class Identity(NamedTuple):
    """Personal data. It must reach no log, status or message."""

    label: str | None
    framing: Box  # the subject's box, relative to its detection
    image: Image  # a small BGR view of the subject and its surroundings, for the correlation filter
    box: Box  # of the subject in `image`
    side_fraction: float  # the subject's side over the frame's
    illumination: tuple[float, ...]
    descriptors: tuple[Descriptor, ...]
    embeddings: tuple[Floats, ...]
