"""Registers two thumbnails: sparse Lucas-Kanade flow, and a robust fit of rotation and zoom."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from firmware_app.compiled import compile_kernel
from firmware_app.estimation.lens import Lens, Rotation
from firmware_app.geometry import Box, Floats, Image, get_image_bounds
from firmware_app.tracking.patches import as_bgr

_THUMBNAIL_PIXELS = 192 * 144
_MIN_POINTS = 8
_MIN_EIGENVALUE = 4e-4  # Lucas-Kanade's smallest eigenvalue, above that of sensor noise
_INLIER_TOLERANCE_PX = 0.5
# Fractions of the textured points:
_MIN_GATED_INLIER_RATIO = 0.2
_MIN_INLIER_RATIO = 0.4
_OVERRIDE_INLIER_RATIO = 0.75
_GATE_PX = 0.8
_RELATIVE_GATE = 0.35
_MAX_PATCH_ERROR = 16.0  # grey levels
_WINDOW_PX = 13


class Thumbnail(NamedTuple):
    """A frame reduced to about 192x144 grey pixels, with its lens and subject at that scale."""

    grey: Image
    lens: Lens
    subject: Box | None  # with a margin, to exclude it from the background

    @classmethod
    def from_frame(cls, frame: Image, lens: Lens, subject: Box | None) -> "Thumbnail":
        scale = math.sqrt(_THUMBNAIL_PIXELS / (lens.width_px * lens.height_px))
        size = max(round(lens.width_px * scale), 16), max(round(lens.height_px * scale), 16)
        # Four samples a pixel against aliasing, at a cost that hardly grows with the frame.
        fine = as_bgr(cv2.resize(frame, (2 * size[0], 2 * size[1])))
        grey = cv2.resize(
            cv2.cvtColor(fine, cv2.COLOR_BGR2GRAY), size, interpolation=cv2.INTER_AREA
        )
        if subject:
            x, y, w, h = (value * scale for value in subject.scale_by(1.2))
            subject = Box(x - _WINDOW_PX / 2, y - _WINDOW_PX / 2, w + _WINDOW_PX, h + _WINDOW_PX)
        return cls(grey, Lens(*size, lens.focal_px * scale, lens.barrel), subject)


class RegistrationResult(NamedTuple):
    """The rotation, or None if too few points agree on one, and the quality of the evidence."""

    rotation: Rotation | None = None
    textured_ratio: float = 0.0  # of all points: those with enough texture to track
    inlier_ratio: float = 0.0  # of the textured points


def estimate_shift_px(before: Image, after: Image) -> Floats:
    """The global translation, by phase correlation."""
    return np.array(cv2.phaseCorrelate(before.astype(np.float32), after.astype(np.float32))[0])


def track_points(
    before: Image, after: Image, points: Floats, shift_px: Floats
) -> tuple[Floats, Floats, int]:
    """Track from an initial `shift_px`. Returns start points, end points and the textured count."""
    points = points.astype(np.float32, order="C")
    moved, found, errors = cv2.calcOpticalFlowPyrLK(
        before,
        after,
        points,
        (points + shift_px).astype(np.float32),
        winSize=(_WINDOW_PX, _WINDOW_PX),
        maxLevel=2,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        minEigThreshold=_MIN_EIGENVALUE,
    )
    # After a jump, a point can converge on a similar patch of a repeating pattern.
    is_valid = (found.ravel() > 0) & (errors.ravel() < _MAX_PATCH_ERROR)
    return points[is_valid], moved[is_valid], int(found.sum())


def register_images(
    before: Image,
    after: Thumbnail,
    points: Floats,
    shift_px: Floats,
    prior: Rotation | None,
    zoom: float = 1.0,
) -> RegistrationResult:
    """Fit a rotation to the flow of `points`, from the initial values `shift_px` and `zoom`.

    A `prior` is a trusted prediction, which gates the points unless nearly all contradict it.
    """
    grey, lens, subject = after
    if subject:
        points = points[(2 * np.abs(points - subject.centre) > subject.size).any(axis=1)]
    if len(points) < _MIN_POINTS:
        return RegistrationResult()
    starts, ends, count = track_points(
        before, grey, points, shift_px + (zoom - 1) * (points - get_image_bounds(grey).centre)
    )
    min_ratio = _MIN_INLIER_RATIO
    if len(starts) < _MIN_POINTS:
        return RegistrationResult(textured_ratio=count / len(points))
    rotation, residuals_px = fit_rotation(lens, starts, ends, _INLIER_TOLERANCE_PX, zoom)
    inlier_count = int((residuals_px < _INLIER_TOLERANCE_PX).sum())
    if prior and inlier_count < _OVERRIDE_INLIER_RATIO * count:
        # People may outnumber the background, so a simple majority cannot override the prior.
        is_consistent = _select_consistent(lens, starts, ends, prior)
        inlier_count = 0
        min_ratio = _MIN_GATED_INLIER_RATIO
        if is_consistent.sum() >= _MIN_POINTS:
            starts, ends = starts[is_consistent], ends[is_consistent]
            rotation, residuals_px = fit_rotation(lens, starts, ends, _INLIER_TOLERANCE_PX, zoom)
            inlier_count = int((residuals_px < _INLIER_TOLERANCE_PX).sum())
    is_valid = inlier_count >= max(_MIN_POINTS, min_ratio * count)
    textured_ratio = count / len(points)
    return RegistrationResult(rotation if is_valid else None, textured_ratio, inlier_count / count)


def _select_consistent(lens: Lens, before_px: Floats, after_px: Floats, prior: Rotation) -> Floats:
    """A mask of the points whose flow is near that predicted by `prior`."""
    matrix = cv2.Rodrigues(np.radians([prior.up_deg, prior.right_deg, -prior.roll_deg]))[0]
    predicted_px = lens.with_zoom(prior.zoom).to_pixels(lens.to_rays(before_px) @ matrix)
    residuals_px = np.hypot(*(predicted_px - after_px).T)
    moves_px = np.hypot(*(predicted_px - before_px).T)
    is_consistent: Floats = residuals_px < _GATE_PX + _RELATIVE_GATE * moves_px
    return is_consistent


def fit_rotation(
    lens: Lens, before_px: Floats, after_px: Floats, tolerance_px: float, zoom: float = 1.0
) -> tuple[Rotation, Floats]:
    """Iteratively reweighted least squares, from the largest consensus set.

    Also returns each point's residual in pixels, scaled down by the allowance for motion blur.
    """
    before, after = lens.to_rays(np.stack([before_px, after_px]))
    rays = (before + after) / 2
    flows = after - before
    unzoomed = flows if zoom == 1 else lens.with_zoom(zoom).to_rays(after_px) - before
    weights, tolerance = _find_consensus(rays, unzoomed, tolerance_px / lens.focal_px)
    for _ in range(3):
        motion = np.linalg.solve(*_build_normal_equations(rays, flows, weights))
        residuals = _update_weights(rays, flows, motion, tolerance, weights)
    right, up, roll, log_zoom = motion.tolist()
    right, up, roll = (math.degrees(2 * math.atan(chord / 2)) for chord in (right, up, roll))
    return Rotation(right, up, math.exp(log_zoom), roll), residuals * tolerance_px


@compile_kernel
def _find_consensus(rays: Floats, flows: Floats, tolerance: float) -> tuple[Floats, float]:
    """The mask of the densest cluster of rotations, and the tolerance widened for speed.

    A median could fall between two clusters.
    """
    count = len(flows)
    rotations = np.empty((count, 2))
    near = np.zeros((count, count))
    for k in range(count):
        for axis in range(2):
            lateral = rays[k, axis]
            forward = rays[k, 2]
            swept = forward * flows[k, axis] - lateral * flows[k, 2]
            rotations[k, axis] = swept / (lateral**2 + forward**2 + 1e-3)
    tolerance += 0.05 * float(np.median(np.abs(rotations)))  # blur and lens errors grow with speed
    for i in range(count):
        for j in range(count):
            distance = abs(rotations[i, 0] - rotations[j, 0]) + abs(
                rotations[i, 1] - rotations[j, 1]
            )
            near[i, j] = distance < 2 * tolerance
    return near[near.sum(axis=1).argmax()], tolerance


@compile_kernel
def _compute_jacobian(x: float, y: float, z: float) -> tuple[tuple[float, float, float], ...]:
    """The derivatives of a ray by rotation right, rotation up, roll and log zoom."""
    return (-z, 0.0, x), (0.0, z, -y), (-y, x, 0.0), (x * z * z, y * z * z, -z * (x * x + y * y))


@compile_kernel
def _build_normal_equations(rays: Floats, flows: Floats, weights: Floats) -> tuple[Floats, Floats]:
    products = 1e-8 * np.eye(4)
    totals = np.zeros(4)
    for k in range(len(flows)):
        jacobian = _compute_jacobian(rays[k, 0], rays[k, 1], rays[k, 2])
        for i in range(4):
            for axis in range(3):
                totals[i] += weights[k] * jacobian[i][axis] * flows[k, axis]
                for j in range(4):
                    products[i, j] += weights[k] * jacobian[i][axis] * jacobian[j][axis]
    return products, totals


@compile_kernel
def _update_weights(
    rays: Floats, flows: Floats, motion: Floats, tolerance: float, weights: Floats
) -> Floats:
    """Set Geman-McClure `weights` in place. Returns each residual, in units of `tolerance`."""
    residuals = np.zeros(len(flows))
    for k in range(len(flows)):
        jacobian = _compute_jacobian(rays[k, 0], rays[k, 1], rays[k, 2])
        for axis in range(3):
            residual = flows[k, axis]
            for i in range(4):
                residual -= motion[i] * jacobian[i][axis]
            residuals[k] += (residual / tolerance) ** 2
        weights[k] = 1 / (1 + 4 * residuals[k]) ** 2
    return np.sqrt(residuals)
