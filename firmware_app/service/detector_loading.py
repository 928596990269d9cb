"""Loads the detector that the settings specify."""

import logging
import os

from firmware_app.detection.detector import Detector
from firmware_app.detection.labels import resolve_labels
from firmware_app.detection.store import CARD_FILE, NoModelError, find_built_directory
from firmware_app.errors import FollowcamError
from firmware_app.settings import Settings

log = logging.getLogger(__name__)


def get_model_version(settings: Settings) -> int | None:
    """The modification time of the model's card, or None if no model would be loaded."""
    card = find_built_directory(settings.detector.model) / CARD_FILE
    return card.stat().st_mtime_ns if settings.detector.enabled and card.is_file() else None


def load_detector(settings: Settings) -> Detector | None:
    """Return None if it is disabled or has no model, unless target.class requires it."""
    options = settings.detector
    target = settings.target
    is_required = bool(target.classes) and not (target.box or target.identity)
    if not options.enabled:
        if is_required:
            raise FollowcamError("target.class needs the detector. Enable it, or set target.box.")
        return None
    # One core is left for the tracker, and more than three gain little.
    thread_count = options.threads or min(max(len(os.sched_getaffinity(0)) - 1, 1), 3)
    try:
        detector = Detector(options.model, options.runtime, options.precision, thread_count)
    except NoModelError as error:
        if is_required:
            raise
        log.info("%s Continuing without a detector.", error)
        return None
    resolve_labels(target.classes, detector.labels)
    return detector
