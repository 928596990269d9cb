"""The L1-optimal path of one coordinate, after Grundmann, Kwatra and Essa (CVPR 2011).

Minimizing the L1 norms of velocity, acceleration and jerk makes each of them zero most of the time,
so the path consists of static, constant-velocity and constant-acceleration segments.
"""

from collections.abc import Sequence
from typing import NamedTuple

import highspy
import numpy as np

from firmware_app.geometry import Floats

KNOT_INTERVAL_S = 0.2
# Receding horizon: each linear program has a bounded size, so the total cost is linear in time.
_WINDOW_KNOT_COUNT = 400
_LOOKAHEAD_KNOT_COUNT = 150  # at a window's end; they are solved again in the next window
_DIFFERENCE_STENCILS = (-1, 1), (1, -2, 1), (-1, 3, -3, 1)
_HISTORY_KNOT_COUNT = 3  # fixed at a window's start, so that every difference spans the boundary
_DRIFT_PENALTY = 2.0
_SPEED_RADIUS_KNOT_COUNT = 4


class Band(NamedTuple):
    """An interval for the path, with a hinge loss outside it. Each field has one value per knot."""

    low: Floats  # NaN where there is no lower bound
    high: Floats  # NaN where there is no upper bound
    weight: Floats | float  # the cost per unit of distance and second; infinite for a hard bound


class Smoothness(NamedTuple):
    """The weights of the time integrals of the absolute derivatives, constant or per knot."""

    velocity: Floats | float
    acceleration: Floats | float
    jerk: Floats | float


class _Terms(NamedTuple):
    """The costs max(min_slope * r, max_slope * r), with r = stencil . path[index:] - offset."""

    stencil: tuple[int, ...]
    indices: Floats
    offsets: Floats
    min_slopes: Floats
    max_slopes: Floats


def solve_path(
    bands: Sequence[Band], smoothness: Smoothness, drift_speeds: Floats | float
) -> Floats:
    """Return the path's value at each knot. The hard bands must intersect at every knot.

    The L1 norm of velocity is the same for a slow drift as for a pan of equal length. One round of
    reweighting (Candes, Wakin and Boyd, 2008) penalizes motion below `drift_speeds`, per second.
    """
    path = _solve_windows(bands, smoothness)
    padded = np.pad(path, _SPEED_RADIUS_KNOT_COUNT, "edge")
    span = 2 * _SPEED_RADIUS_KNOT_COUNT
    speeds = abs(padded[span:] - padded[:-span]) / (span * KNOT_INTERVAL_S)
    factors = 1 + _DRIFT_PENALTY / (1 + speeds / drift_speeds)
    return _solve_windows(bands, smoothness._replace(velocity=smoothness.velocity * factors))


def _solve_windows(bands: Sequence[Band], smoothness: Smoothness) -> Floats:
    knot_count = len(bands[0].low)
    bands = [band._replace(weight=np.broadcast_to(band.weight, knot_count)) for band in bands]
    weights = [np.broadcast_to(weight, knot_count) for weight in smoothness]
    path = np.empty(knot_count)
    solved_count = 0
    while solved_count < knot_count:
        start = max(solved_count - _HISTORY_KNOT_COUNT, 0)
        window = slice(start, min(start + _WINDOW_KNOT_COUNT, knot_count))
        history = path[start:solved_count]
        terms = [_create_point_terms(history, -np.inf, np.inf)]
        for low, high, weight in bands:
            slopes = np.asarray(weight)[window] * KNOT_INTERVAL_S
            terms.append(_create_point_terms(low[window], -slopes, 0, len(history)))
            terms.append(_create_point_terms(high[window], 0, slopes, len(history)))
        for stencil, weight in zip(_DIFFERENCE_STENCILS, weights, strict=True):
            order = len(stencil) - 1
            # A finite difference takes the least weight of its knots.
            spans = [weight[window][shift : shift - order or None] for shift in range(order + 1)]
            slopes = np.min(spans, axis=0) / KNOT_INTERVAL_S ** (order - 1)
            indices = np.arange(len(slopes))
            terms.append(_Terms(stencil, indices, np.zeros(len(slopes)), -slopes, slopes))
        path[window] = _minimize_terms(terms, window.stop - start)
        solved_count = window.stop - _LOOKAHEAD_KNOT_COUNT * (window.stop < knot_count)
    return path


def interpolate_path(path: Floats, times_s: Floats) -> Floats:
    """Evaluate the quadratic B-spline of `path`, whose first knot is at 0 s. It is C1."""
    padded = np.pad(path, 1, "reflect", reflect_type="odd")
    positions = np.clip(times_s / KNOT_INTERVAL_S, -0.5, len(path) - 0.5)
    indices = np.clip(np.rint(positions).astype(int), 0, len(path) - 1)
    offsets = positions - indices
    before, nearest, after = (padded[indices + shift] for shift in range(3))
    values: Floats = (
        nearest
        + (before - nearest) * (0.5 - offsets) ** 2 / 2
        + (after - nearest) * (0.5 + offsets) ** 2 / 2
    )
    return values


def _create_point_terms(
    offsets: Floats, min_slopes: Floats | float, max_slopes: Floats | float, first_index: int = 0
) -> _Terms:
    """One term for each knot from `first_index` on whose offset is not NaN."""
    indices = first_index + np.flatnonzero(~np.isnan(offsets[first_index:]))
    columns = np.broadcast_arrays(offsets, min_slopes, max_slopes)
    return _Terms((1,), indices, *(column[indices] for column in columns))


def _minimize_terms(terms: Sequence[_Terms], knot_count: int) -> Floats:
    """Solve the dual program, which has one bounded variable per term and one row per knot.

    The primal would need a row per term, and slack variables. The path is the dual's multipliers.
    """
    entry_counts = np.concatenate([np.full(len(t.indices), len(t.stencil)) for t in terms])
    program = highspy.HighsLp()
    program.num_col_ = len(entry_counts)
    program.num_row_ = knot_count
    program.col_cost_ = np.concatenate([t.offsets for t in terms])
    program.col_lower_ = np.concatenate([t.min_slopes for t in terms])
    program.col_upper_ = np.concatenate([t.max_slopes for t in terms])
    program.row_lower_ = program.row_upper_ = np.zeros(knot_count)
    matrix = program.a_matrix_  # in compressed sparse column format
    matrix.start_ = np.concatenate([[0], np.cumsum(entry_counts)])
    matrix.index_ = np.concatenate(
        [np.add.outer(t.indices, np.arange(len(t.stencil))).ravel() for t in terms]
    )
    matrix.value_ = np.concatenate([np.tile(t.stencil, len(t.indices)) for t in terms])
    solver = highspy.Highs()  # type: ignore[no-untyped-call]
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("presolve", "off")
    solver.passModel(program)
    solver.run()
    if (status := solver.getModelStatus()) != highspy.HighsModelStatus.kOptimal:
        raise RuntimeError(f"HiGHS returned {status.name} for a path of {knot_count} knots")
    return np.array(solver.getSolution().row_dual)
