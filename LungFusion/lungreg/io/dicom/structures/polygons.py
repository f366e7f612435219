"""The closed contours of one plane as trapezoids (see `core.trapezoids`), and those as pixels."""

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.structures.trapezoids import TrapezoidIndex, compute_areas, expand_ranges, sample_trapezoids

# A hole may cross its outline by this fraction of its area, or of the wall's if that is smaller.
_HOLE_OVERSHOOT = 0.05
_COINCIDENT_MM = 1e-7  # above float64 rounding; edges this close coincide, as in a keyhole
_MAX_SPLIT_ITERATIONS = 8  # each one splits every band at the intersections of adjacent edges


def decompose_plane(polygons: list[Array], *, exclusive: bool) -> tuple[Array, Array]:
    """The region that `polygons`, each (vertices, 2) in mm, enclose.

    Returns its trapezoids (n, 6), and its boundary segments (m, 2 ends, xy) that are not horizontal.
    A polygon within another is a hole, and those that overlap in part are united.
    With `exclusive`, any overlap cancels.
    """
    starts = np.concatenate(polygons)
    ends = np.concatenate([part for polygon in polygons for part in (polygon[1:], polygon[:1])])
    edges, cells = _split_into_cells(starts, ends)
    if exclusive or len(polygons) == 1:
        is_inside = np.arange(len(cells)) % 2 == 0
    else:
        owners = np.repeat(np.arange(len(polygons)), [len(polygon) for polygon in polygons])
        is_inside = _classify_cells(owners[edges], compute_areas(cells), len(polygons))
    widths = cells[:, 4] - cells[:, 2] + cells[:, 5] - cells[:, 3]
    is_band_end = cells[:, 0] != np.append(cells[1:, 0], np.inf)
    kept = np.flatnonzero((widths > _COINCIDENT_MM) | is_band_end)
    padded = np.concatenate([[False], is_inside[kept], [False]])
    runs = np.flatnonzero(padded[1:] != padded[:-1])
    first_cells, last_cells = kept[runs[::2]], kept[runs[1::2] - 1]
    trapezoids = cells[first_cells]
    trapezoids[:, 4:] = cells[last_cells, 4:]
    left_edge_cells = np.sort(np.concatenate([first_cells, last_cells + 1]))
    return trapezoids, _merge_sides(edges[left_edge_cells], cells[left_edge_cells])


def _merge_sides(edges: Array, cells: Array) -> Array:
    """The left sides of `cells` as segments (m, 2 ends, xy), joined along each of `edges`."""
    order = np.argsort(edges, kind="stable")
    edges, cells = edges[order], cells[order]
    is_break = np.ones(len(edges) + 1, bool)
    is_break[1:-1] = (edges[1:] != edges[:-1]) | (cells[1:, 0] != cells[:-1, 1])
    return np.stack([cells[is_break[:-1], 2::-2], cells[is_break[1:], 3::-2]], axis=1)


def _split_into_cells(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Split the plane into bands of y in which no edges end or intersect, and those at the edges.

    Returns the edge index (n,) and the trapezoid (n, 6) to its right, sorted by band and x.
    The last trapezoid of each band has zero width.
    """
    levels, steps = np.unique(starts[:, 1]), ends - starts
    for _ in range(_MAX_SPLIT_ITERATIONS):
        first, last = np.searchsorted(levels, starts[:, 1]), np.searchsorted(levels, ends[:, 1])
        edges, bands = expand_ranges(np.minimum(first, last), np.abs(last - first))
        y = np.array([levels[bands], levels[bands + 1]])
        x = starts[edges, 0] + (y - starts[edges, 1]) / steps[edges, 1] * steps[edges, 0]
        order = np.lexsort((x[0] + x[1], bands))
        edges, bands, x, y = edges[order], bands[order], x[:, order], y[:, order]
        widths = np.zeros_like(x)
        widths[:, :-1] = (x[:, 1:] - x[:, :-1]) * (bands[1:] == bands[:-1])
        is_crossed = np.minimum(*widths) < -_COINCIDENT_MM
        if not is_crossed.any():
            break
        (y0, y1), (width0, width1) = y[:, is_crossed], widths[:, is_crossed]
        levels = np.union1d(levels, y0 + (y1 - y0) * width0 / (width0 - width1))
    return edges, np.concatenate([y, x, x + widths]).T


def _classify_cells(owners: Array, cell_areas: Array, polygon_count: int) -> Array:
    """Whether each cell is inside. `owners` has the polygon index of each cell's left edge."""
    entries, exits = np.argsort(owners, kind="stable").reshape(-1, 2).T
    signs = np.ones(len(owners), int)
    signs[exits] = -1

    def find_covered_cells(is_selected: Array) -> Array:
        return np.asarray(np.cumsum(signs * is_selected[owners]) > 0)

    def sum_by_polygon(cell_values: Array) -> Array:
        cumulative = np.concatenate([[0], np.cumsum(cell_values)])
        return np.bincount(owners[entries], cumulative[exits] - cumulative[entries], polygon_count)

    indices, areas = np.arange(polygon_count), sum_by_polygon(cell_areas)
    depths, holes = np.zeros(polygon_count, int), {}
    overlapping = np.unique(owners[entries[exits - entries > 1]])
    for outer in overlapping[np.argsort(-areas[overlapping])]:
        outside_areas = sum_by_polygon(cell_areas * ~find_covered_cells(indices == outer))
        is_nested = outside_areas < _HOLE_OVERSHOOT * np.minimum(areas, areas[outer] - areas)
        is_nested[outer] = False
        depths[is_nested] = np.maximum(depths[is_nested], depths[outer] + 1)
        if depths[outer] % 2 == 0 and is_nested.any():
            holes[outer] = is_nested
    is_solid = depths % 2 == 0
    is_solid[list(holes)] = False
    is_inside = find_covered_cells(is_solid)
    for outer, is_hole in holes.items():
        is_inside |= find_covered_cells(indices == outer) & ~find_covered_cells(is_hole)
    return is_inside


def rasterise_plane(trapezoids: Array, polygons: list[Array], shape: tuple[int, ...]) -> Array:
    """A mask [y, x] of the pixel centres in `trapezoids`, the decomposition of `polygons`.

    Both are in pixel coordinates. A contour that passes between the centres gets as many pixels
    as its area fills, and at least one.
    """
    first_rows, end_rows = np.ceil(trapezoids[:, :2].T).astype(int)
    indices, rows = expand_ranges(first_rows, end_rows - first_rows)
    y0, y1, left0, left1, right0, right1 = trapezoids[indices].T
    y_fractions, crossings = (rows - y0) / (y1 - y0), np.zeros(shape, bool)
    for x0, x1 in ((left0, left1), (right0, right1)):
        np.logical_xor.at(crossings, (rows, np.ceil(x0 + y_fractions * (x1 - x0)).astype(int)), True)
    mask = np.logical_xor.accumulate(crossings, axis=1)

    if 2 * np.count_nonzero(mask) < compute_areas(trapezoids).sum():
        mask[_round_to_pixels(_sample_per_pixel(trapezoids))] = True
    if len(polygons) > 1 and (thin_polygons := list(filter(_is_thin, polygons))):
        index = TrapezoidIndex(trapezoids, np.zeros(len(trapezoids), int))
        for polygon in thin_polygons:
            points = _sample_per_pixel(decompose_plane([polygon], exclusive=True)[0])
            pixels = _round_to_pixels(points[index.contains(np.zeros(len(points), int), points)])
            if 2 * np.count_nonzero(mask[pixels]) < len(pixels[0]):
                mask[pixels] = True
    return mask


def _is_thin(polygon: Array) -> bool:
    """Whether a convex polygon of this area and perimeter can miss every pixel centre."""
    x, y = polygon.T
    dx, dy = (np.concatenate([polygon[1:], polygon[:1]]) - polygon).T
    return bool(abs(x @ dy - y @ dx) <= np.hypot(dx, dy).sum())  # Bender's bound: 2 A <= P


def _sample_per_pixel(trapezoids: Array) -> Array:
    if len(trapezoids) == 0:
        return np.zeros((0, 2))
    count = max(1, round(compute_areas(trapezoids).sum()))
    return sample_trapezoids(trapezoids, np.array([len(trapezoids)]), np.array([count]))


def _round_to_pixels(points: Array) -> tuple[Array, ...]:
    return tuple(np.rint(points.T[::-1]).astype(int))
