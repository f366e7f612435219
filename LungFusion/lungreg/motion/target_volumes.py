"""Target volumes for planning: selection, propagation to the phases, the ITV and the PTV."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.structures.roles import select_by_name
from lungreg.core.structures.structure import Structure, build_label_map, subsample_mask_points
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.io.segmentations import Structures
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.mapping import Mapping, compute_jacobian_at
from lungreg.numerics.masks.propagation import propagate_structures
from lungreg.numerics.masks.voxels import rasterize_mask

_MAX_SAMPLE_COUNT = 40_000
_FINE_SPACING_MM, _MIN_SUBDIVISION_COUNT = 0.6, 3  # of the voxels of a PTV
_MAX_FINE_VOXEL_COUNT = 48e6  # in the box around all PTVs: a cube of 140 mm on a usual planning CT
_COST_LIMIT = 127  # a squared elliptical distance of 1, such that the sum of two fits in a byte
_MIN_AXIS_COSINE = 0.99999  # a grid within a quarter of a degree of the patient's axes is aligned with them
_ITV_SUFFIX = " ITV"
_ITV_COLOUR, _PTV_COLOUR = (1.0, 0.75, 0.0), (0.15, 0.45, 1.0)


def select_target_indices(
    structures: Sequence[Structure], names: Sequence[str] | None, *, is_required: bool
) -> tuple[int, ...]:
    """The indices of the targets: those in `names`, else the GTVs and CTVs, else the only structure.

    Raises `InputError` if there is none and one `is_required`.
    """
    nonempty = {index: s for index, s in enumerate(structures) if s.mask.array.any()}
    if names is not None:
        selected = select_by_name(structures, names)
        if empty := [s.name for s in selected if not s.mask.array.any()]:
            raise InputError(f"The target {empty[0]} is empty; choose another.")
        return tuple(index for index, s in nonempty.items() if s in selected)
    indices = tuple(index for index, s in nonempty.items() if s.role in ("GTV", "CTV"))
    if not indices and len(nonempty) == 1:
        indices = tuple(index for index, s in nonempty.items() if s.is_target or s.role_source == "default")
    if is_required and not indices:
        raise InputError(
            "No structure is a GTV or CTV by its type or its name; say which are the targets, among "
            f"{', '.join(s.name for s in structures)}."
        )
    return indices


def compute_centroid_and_volume(structure: Structure, mapping: Mapping) -> list[float]:
    """[x, y, z, volume] of `structure` under `mapping`, in LPS mm and mL, without resampling it."""
    points = subsample_mask_points(structure.mask, _MAX_SAMPLE_COUNT)
    jacobians = compute_jacobian_at(mapping, points)
    return [*np.average(mapping.move(points), axis=0, weights=jacobians), structure.volume_ml * jacobians.mean()]


def propagate_to_phase(structures: Sequence[Structure], mapping: Mapping, grid: Grid) -> list[Structure]:
    """Structures of the reference on a phase's `grid`.

    `mapping` leads from the reference to the phase, and is inverted only around the mapped structures.
    """
    grids = [s.mask.grid.with_spacing(np.maximum(s.mask.grid.spacing, 6)) for s in structures if s.mask.array.any()]
    mapped_points = np.concatenate([mapping.move(each.get_points().reshape(-1, 3)) for each in grids])
    box = grid.crop_to_points(Grid.from_points(mapped_points, grid.axes, 12).corners)
    if box.voxel_count == 0:
        box = grid.crop((slice(0, 1),) * 3)
    return propagate_structures(structures, mapping.invert(box), box)


def build_itvs(by_phase: Sequence[Sequence[Structure]], weights: Array, grid: Grid) -> Structures:
    """The union on `grid` of each structure over the phases with `weights` above 0, all in one frame of reference."""
    itvs = Structures()
    for instances in zip(*itertools.compress(by_phase, weights), strict=True):
        first, box = instances[0], grid.crop_to_points(np.concatenate([s.mask.grid.corners for s in instances]))
        union = build_label_map(instances, [1] * len(instances), box if box.voxel_count else first.mask.grid)
        colour = _ITV_COLOUR if first.is_target else first.colour
        itv = replace(first, name=first.name + _ITV_SUFFIX, mask=Structure.from_mask("", union).mask, colour=colour)
        role = first.role if first.role == "PTV" else "ITV" if first.is_target else "derived"
        itvs.append(itv.with_role(role, "computed"))
    return itvs


def build_ptvs(
    targets: Sequence[Structure], margins_mm: Sequence[Array], grid: Grid, suffix: str = "PTV"
) -> Structures:
    """Each target, expanded by its margins from `parse_margins`. All lie on one subdivision of the CT's `grid`."""
    ptvs, factors = Structures(), _select_subdivision([s.mask for s in targets], np.max(margins_mm), grid)
    for target, margins in zip(targets, margins_mm, strict=True):
        mask = Structure.from_mask("", expand_by_margins(target.mask, margins, grid, factors)).mask
        name = f"{target.name.removesuffix(_ITV_SUFFIX)} {suffix}"
        ptvs.append(replace(target, name=name, mask=mask, colour=_PTV_COLOUR, label=None).with_role("PTV", "computed"))
    return ptvs


def _select_subdivision(masks: Sequence[Volume], margin_mm: float, grid: Grid) -> Array:
    """[xyz]: into how many parts a voxel of `grid` is split. They are odd, so that its centre stays a centre."""
    voxel_count = Grid.from_points(np.concatenate([m.grid.corners for m in masks]), grid.axes, margin_mm).voxel_count
    factors = np.maximum(np.ceil(grid.spacing / _FINE_SPACING_MM - 1e-3).astype(int) | 1, _MIN_SUBDIVISION_COUNT)
    while voxel_count * factors.prod() > _MAX_FINE_VOXEL_COUNT and factors.max() > 1:
        factors[np.where(factors > 1, grid.spacing / factors, np.inf).argmin()] -= 2
    return factors


def expand_by_margins(mask: Volume, margins_mm: Array, grid: Grid, factors: Array | None = None) -> Volume:
    """`mask`, expanded by at least `margins_mm`, on `grid` with each voxel split into `factors` [xyz] parts.

    `margins_mm`, from `parse_margins`, are the semi-axes of an ellipsoid along the patient's axes. The surface
    of `mask` is the level 0.5 of its linear interpolation.
    """
    mask = rasterize_mask(mask, grid)
    if not mask.array.any():
        return mask
    factors = _select_subdivision([mask], margins_mm.max(), grid) if factors is None else factors
    cropped = mask.crop(compute_bounding_box(mask.array))
    fine = Grid.from_centre(cropped.grid.size * factors, grid.axes / factors, cropped.grid.centre)
    inside = resample_separable(cropped.pad(1), fine).array >= 0.5
    if np.abs(grid.direction).max(axis=0).min() < _MIN_AXIS_COSINE and np.ptp(margins_mm) > 0:
        return _dilate_oblique(Volume(inside, fine), margins_mm).crop_to_points(grid.corners)
    # The squared elliptical distance is a sum over the axes, so the dilation is one minimum filter for each.
    costs, corner = np.where(inside, np.uint8(0), np.uint8(_COST_LIMIT)), np.zeros(3)
    for axis, direction in enumerate(grid.direction.T):
        patient_axis = np.abs(direction).argmax()
        radii = margins_mm[patient_axis][:: int(np.sign(direction[patient_axis]))] / fine.spacing[axis]
        costs, corner[axis] = _spread_costs(costs, 2 - axis, radii)
    box = Grid(costs.shape[::-1], build_affine(fine.axes, fine.to_physical(corner)))
    return Volume(costs < _COST_LIMIT, box).crop_to_points(grid.corners)


def _spread_costs(costs: Array, axis: int, radii: Array) -> tuple[Array, int]:
    """The minimum over shifts along `axis` of cost plus squared shift, and the index of its first element.

    Shifts are relative to `radii`, in voxels in the negative and the positive direction. A flat surface advances by
    whole voxels, rounded up.
    """
    low, high = np.ceil(radii - 1e-3).astype(int).tolist()
    shape = list(costs.shape)
    shape[axis] += low + high
    result, buffer = np.full(shape, _COST_LIMIT, np.uint8), np.empty_like(costs)
    for shift in range(-low, high + 1):
        distance = abs(shift) / radii[int(shift > 0)] if shift else 0
        np.add(costs, np.uint8(min(_COST_LIMIT * distance**2, _COST_LIMIT - 1)), out=buffer)
        view = result[(slice(None),) * axis + (slice(low + shift, low + shift + costs.shape[axis]),)]
        np.minimum(view, buffer, out=view)
    return result, -low


def _dilate_oblique(mask: Volume, margins_mm: Array) -> Volume:
    """Dilation by an ellipsoid whose axes are not those of the grid, by FFT convolution."""
    half_size = np.ceil(margins_mm.max() / mask.grid.spacing).astype(int) + 1
    offsets = Grid.from_centre(2 * half_size + 1, mask.grid.axes, (0, 0, 0)).get_points()
    radii = np.where(offsets < 0, margins_mm[:, 0], margins_mm[:, 1]) + mask.grid.spacing.max() / 2
    element = (((offsets / radii) ** 2).sum(axis=-1) <= 1).astype(np.float32)
    from scipy.signal import fftconvolve  # its import takes a second

    overlap = fftconvolve(mask.array.astype(np.float32), element)
    return Volume(overlap > 0.5, Grid.from_centre(overlap.shape[::-1], mask.grid.axes, mask.grid.centre))
