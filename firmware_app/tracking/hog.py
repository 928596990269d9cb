"""Histograms of oriented gradients, normalized as by Felzenszwalb et al. (2010)."""

import numpy as np

from firmware_app.compiled import compile_kernel
from firmware_app.geometry import Floats, Image

CELL_PX = 4
_CLIP = 0.2
f32 = np.float32


def compute_hog(grey: Image, bins: int) -> Floats:
    """Return planes of cells: `bins` signed orientations, `bins / 2` unsigned, and one energy."""
    return _normalize_cells(_accumulate_cells(grey, bins))


@compile_kernel
def _compute_row_gradients(
    grey: Image, y: int, bins: int, magnitude: Floats, direction: Floats
) -> None:
    """Write row `y`'s gradient magnitudes, and directions in bins. Branch-free, to vectorize."""
    height, width = grey.shape
    above = grey[max(y - 1, 0), 1:]
    below = grey[min(y + 1, height - 1), 1:]
    left = grey[y]
    right = grey[y, 2:]
    bin_count = f32(bins)
    for x in range(width - 2):
        dx = f32(right[x]) - f32(left[x])
        dy = f32(below[x]) - f32(above[x])
        # Within a quadrant, a cubic in `ratio` gives the angle (in revolutions) to 0.3 degrees.
        ratio = (abs(dy) - abs(dx)) / (abs(dy) + abs(dx) + f32(1e-6))
        angle = f32(0.125) + ratio * (f32(0.15625) - f32(0.03125) * ratio * ratio)
        angle = f32(0.5) - angle if dx < 0 else angle
        angle = f32(1.0) - angle if dy < 0 else angle
        direction[x + 1] = abs(angle) * bin_count
        magnitude[x + 1] = np.sqrt(dx * dx + dy * dy)


@compile_kernel
def _accumulate_cells(grey: Image, bins: int) -> Floats:
    """Vote each gradient into two orientation bins and four cells, by linear interpolation."""
    height, width = grey.shape
    rows = height // CELL_PX
    columns = width // CELL_PX
    cells = np.empty((bins, rows, columns), f32)
    magnitude = np.zeros(width, f32)
    direction = np.zeros(width, f32)
    # Per-pixel-column sums, for the rows of cells above and below the current row of pixels.
    # Two extra bins take orientations that wrap around, and two extra pixels pad each side.
    stride = bins + 2
    upper = np.zeros((width + 4) * stride, f32)
    lower = np.zeros((width + 4) * stride, f32)
    filtered = np.empty((width - 3) * stride, f32)
    one = np.uint64(1)
    for y in range(height + 2):
        phase = (y + 2) % CELL_PX
        if y < height:
            _compute_row_gradients(grey, y, bins, magnitude, direction)
            lower_weight = (f32(phase) + f32(0.5)) / f32(CELL_PX)
            upper_weight = f32(1.0) - lower_weight
            for x in range(width):
                bin_index = np.int32(direction[x])
                second = magnitude[x] * (direction[x] - f32(bin_index))
                first = magnitude[x] - second
                offset = np.uint64((x + 2) * stride + bin_index)
                upper[offset] += upper_weight * first
                upper[offset + one] += upper_weight * second
                lower[offset] += lower_weight * first
                lower[offset + one] += lower_weight * second
        if phase < CELL_PX - 1:
            continue
        row = (y + 2) // CELL_PX - 1
        if row >= 0:
            _sum_columns(upper, stride, filtered)
            for column in range(columns):
                start = np.uint64(column * CELL_PX * stride)
                filtered[start] += filtered[start + np.uint64(bins)]
                filtered[start + one] += filtered[start + np.uint64(bins + 1)]
                for index in range(bins):
                    cells[index, row, column] = filtered[start + np.uint64(index)]
        upper, lower = lower, upper
        lower[:] = 0
    return cells


@compile_kernel
def _sum_columns(sums: Floats, stride: int, out: Floats) -> None:
    """Filter the column sums horizontally with a triangular kernel of eight pixels."""
    a = sums
    b = sums[stride:]
    c = sums[2 * stride :]
    d = sums[3 * stride :]
    e = sums[4 * stride :]
    f = sums[5 * stride :]
    g = sums[6 * stride :]
    h = sums[7 * stride :]
    for i in range(out.size):
        out[i] = (
            f32(0.125) * (a[i] + h[i])
            + f32(0.375) * (b[i] + g[i])
            + f32(0.625) * (c[i] + f[i])
            + f32(0.875) * (d[i] + e[i])
        )


@compile_kernel
def _normalize_cells(cells: Floats) -> Floats:
    """Normalize each cell by each of the four 2x2 blocks that contain it, clip, and sum."""
    bins, rows, columns = cells.shape
    half = bins // 2
    count = rows * columns
    signed = cells.reshape(bins, count)
    energy = np.zeros(count, f32)
    for index in range(half):
        for i in range(count):
            energy[i] += (signed[index, i] + signed[index + half, i]) ** 2
    blocks = np.empty((rows + 1, columns + 1), f32)
    for row in range(rows + 1):
        top = max(row - 1, 0) * columns
        bottom = min(row, rows - 1) * columns
        for column in range(columns + 1):
            left = max(column - 1, 0)
            right = min(column, columns - 1)
            total = energy[top + left] + energy[top + right]
            total += energy[bottom + left] + energy[bottom + right]
            blocks[row, column] = f32(1.0) / np.sqrt(total + f32(100.0))
    norms = np.empty((4, count), f32)
    for corner in range(4):
        for row in range(rows):
            for column in range(columns):
                norms[corner, row * columns + column] = blocks[
                    row + corner // 2, column + corner % 2
                ]
    out = np.zeros((bins + half + 1, count), f32)
    clip = f32(_CLIP * np.sqrt(18 / bins))
    a = norms[0]
    b = norms[1]
    c = norms[2]
    d = norms[3]
    texture = out[bins + half]
    for index in range(bins + half):
        # An unsigned plane is the sum of two opposite orientations.
        first = signed[index % bins]
        second = signed[index % half + half]
        is_unsigned = f32(index >= bins)
        plane = out[index]
        for i in range(count):
            v = first[i] + is_unsigned * second[i]
            clipped = min(v * a[i], clip) + min(v * b[i], clip)
            plane[i] = f32(0.5) * (clipped + min(v * c[i], clip) + min(v * d[i], clip))
    for index in range(bins):
        for i in range(count):
            texture[i] += f32(0.2357) * out[index, i]
    return out.reshape(bins + half + 1, rows, columns)
