"""Named regions, such as contours and lobes, and their label maps. They may overlap, and each has its own grid."""

from __future__ import annotations

import colorsys
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.provenance import UNKNOWN, Provenance
from lungreg.core.quality import GOOD, Quality
from lungreg.core.validation import ImageLike, as_volume
from lungreg.core.volume import Volume, compute_bounding_box

from .classification import ROLES, UNCLASSIFIED, Anatomy, Classification, FactSource, Role, Side
from .contour_mask import compute_mask_volume_mm3
from .name_parser import parse_structure_name
from .terminology import classify_segment_tags

type Colour = tuple[float, ...]  # red, green and blue from 0 to 1
_MAX_UNCHECKED_LABEL_COUNT = 255
_SLAB_VOXELS = 2_000_000
LABEL_NAMES = "LabelNames"  # an image's metadata: JSON, from each value to its name
MAX_LABEL_COUNT = 4096
_TIE_OFFSET_VOXELS = 1e-6  # above the rounding error of a position
_MAX_UNCHECKED_VALUE_COUNT = 30  # no scan has so few
_SAMPLE_COUNT, _COARSE_SAMPLE_COUNT = 200_000, 16  # in all, and along each axis for a quick rejection
# In an intensity image upsampled by 2 without interpolation, half of the neighbours are equal.
_MIN_EQUAL_NEIGHBOUR_FRACTION = 0.55
# A smooth integer image has constant regions too, but steps of 1 between them.
_MAX_UNIT_STEP_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class Structure:
    """A named region. Its role comes from the user, else from its file, else from its name."""

    name: str
    mask: Volume  # boolean
    colour: Colour | None = None
    label: int | None = None  # its value, if it came from a label map
    provenance: Provenance = UNKNOWN  # with the image that it was drawn on
    stated: Classification = UNCLASSIFIED  # by the user or by its file

    @classmethod
    def from_mask(cls, name: str, mask: Volume, colour: Colour | None = None, label: int | None = None) -> Structure:
        """A structure of the non-zero voxels of `mask`, cropped to their bounding box plus one voxel."""
        box = compute_bounding_box(mask.array, margin=1) if mask.array.any() else (slice(0, 1),) * 3
        part = mask.crop(box)
        return cls(name, Volume(part.array.astype(bool), part.grid), colour, label)

    @property
    def classification(self) -> Classification:
        return self.stated.complete(parse_structure_name(self.name))

    @property
    def role(self) -> Role:
        """GTV, ITV, CTV, PTV, organ, external, derived or other."""
        return self.classification.role or "organ"

    @property
    def role_source(self) -> FactSource:
        """Where `role` comes from: user, file, computed, data, name or default."""
        return self.classification.source

    @property
    def anatomy(self) -> Anatomy | None:
        """Lung, upper lobe, middle lobe or lower lobe; None for any other tissue."""
        return self.classification.anatomy

    @property
    def side(self) -> Side | None:
        """Of a lung or a lobe."""
        return self.classification.side

    @property
    def is_target(self) -> bool:
        return self.classification.is_target

    def with_role(self, role: str, source: FactSource = "user") -> Structure:
        """A copy with another role, given in any letter case."""
        for known in ROLES:
            if known.lower() == str(role).strip().lower():
                stated = replace(self.stated, role=known, source=source, interpreted_type="")
                return replace(self, stated=stated)
        raise InputError(f"The role of {self.name} must be one of {', '.join(ROLES)}, not {role!r}.")

    @property
    def quality(self) -> Quality:
        """The verdict on the result that made it. What a user drew is good."""
        return self.provenance.quality or GOOD

    @property
    def volume_ml(self) -> float:
        """NaN if it is empty under a verdict that is not good: it may have left the image."""
        volume_mm3 = compute_mask_volume_mm3(self.mask)
        return volume_mm3 / 1000 if volume_mm3 or self.quality.ok else np.nan


type StructuresLike = ImageLike | Mapping[str, ImageLike] | Sequence[Structure]


def get_palette_colour(index: int) -> Colour:
    """The default colour of the structure at `index`."""
    return colorsys.hsv_to_rgb(index * 0.618 % 1, 0.65, 0.95)


def _parse_segments(image: sitk.Image) -> list[Structure]:
    """From the header of a .seg.nrrd."""
    volume, structures = Volume.from_image(image), []
    layers = volume.array.reshape(*volume.grid.shape, -1)
    header = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    masks: dict[int, dict[int, Volume]] = {}  # by layer and label
    for index in itertools.takewhile(lambda i: f"Segment{i}_ID" in header, itertools.count()):
        key = f"Segment{index}_"
        # Before Slicer 4.11 each segment had a separate layer, with any value but 0.
        layer, label = int(header.get(key + "Layer", index)), int(header.get(key + "LabelValue", 1))
        if layer not in masks:
            values = layers[..., layer] if key + "LabelValue" in header else layers[..., layer] > 0
            masks[layer] = split_label_map(volume.with_values(values), "It")
        colour = tuple(map(float, header.get(key + "Color", "").split())) or None
        name = header.get(key + "Name", header[key + "ID"])
        tags = dict(tag.partition(":")[::2] for tag in header.get(key + "Tags", "").split("|"))
        mask, stated = masks[layer].get(label, masks[layer][0]), classify_segment_tags(tags, name)
        structures.append(Structure(name, mask, colour, label, volume.provenance, stated))
    return structures


def _compute_label_boxes(labels: Array, name: str) -> dict[int, Array]:
    """The minimum and maximum z, y, x indices (2, 3) of each label, from the runs along x."""
    boxes: dict[int, Array] = {}
    thickness = max(1, _SLAB_VOXELS // labels[0].size)
    for first in range(0, len(labels), thickness):
        slab = np.ascontiguousarray(labels[first : first + thickness])
        if slab.dtype.kind == "f":
            slab = np.where(np.isnan(slab), 0, slab)
        flat, width = slab.ravel(), slab.shape[2]
        changes = np.ones(flat.size + 1, bool)
        np.not_equal(flat[1:], flat[:-1], out=changes[1:-1])
        changes[::width] = True
        edges = np.flatnonzero(changes)
        values = flat[edges[:-1]]
        order = np.flatnonzero(values != 0)
        order = order[np.argsort(values[order], kind="stable")]
        values, starts = np.unique(values[order], return_index=True)
        if not (np.isfinite(values) & (values > 0) & (values == values // 1)).all():
            raise InputError(f"{name} is not a label map; give whole numbers from 0 up, one for each structure.")
        ends = (np.unravel_index(indices, slab.shape) for indices in (edges[order], edges[order + 1] - 1))
        lows, highs = (
            ufunc.reduceat(np.array(indices), starts, axis=1).T + np.array([first, 0, 0])
            for ufunc, indices in zip((np.minimum, np.maximum), ends, strict=True)
        )
        for value, low, high in zip(map(int, values), lows, highs, strict=True):
            known = boxes.get(value, (low, high))
            boxes[value] = np.array([np.minimum(known[0], low), np.maximum(known[1], high)])
        if len(boxes) > MAX_LABEL_COUNT:
            break
    return dict(sorted(boxes.items()))


def _get_enclosing_slices(*boxes: Array) -> tuple[slice, ...]:
    ends = np.concatenate(boxes)
    return tuple(map(slice, (ends.min(axis=0) - 1).clip(0).tolist(), (ends.max(axis=0) + 2).tolist()))


def _extract_labels(volume: Volume, name: str) -> list[Structure]:
    boxes = _compute_label_boxes(volume.array, name)
    if len(boxes) > MAX_LABEL_COUNT or (
        len(boxes) > _MAX_UNCHECKED_LABEL_COUNT
        and not is_label_array(volume.array[_get_enclosing_slices(*boxes.values())])
    ):
        raise InputError(
            f"{name} has {len(boxes)} or more different values, so it is not a label map; give a segmentation."
        )
    structures = []
    for value, box in boxes.items():
        part = volume.crop(_get_enclosing_slices(box))
        structures.append(Structure(str(value), part.with_values(part.array == value), None, value))
    return structures


def split_label_map(labels: Volume, name: str) -> dict[int, Volume]:
    """The mask of each label, cropped to its bounding box. Label 0 has an empty mask."""
    empty = labels.crop((slice(0, 1),) * 3).with_values(np.zeros((1, 1, 1), bool))
    return {0: empty} | {int(part.name): part.mask for part in _extract_labels(labels, name)}


def as_structures(source: StructuresLike, name: str) -> list[Structure]:
    """Structures from a label map, a .seg.nrrd image, masks by name, or a list. `name` starts an error message."""
    if isinstance(source, Mapping):
        volumes = {str(key): as_volume(mask, f"{name} ({key})") for key, mask in source.items()}
        structures = [
            Structure.from_mask(key, mask.with_values(np.abs(mask.array) > 0)) for key, mask in volumes.items()
        ]
    elif isinstance(source, list | tuple) and all(isinstance(item, Structure) for item in source):
        structures = list(source)
    elif isinstance(source, sitk.Image) and source.HasMetaDataKey("Segment0_ID"):
        try:
            structures = _parse_segments(source)
        except (ValueError, IndexError) as error:
            raise InputError(f"{name} has a damaged list of segments; save it again.") from error
    else:
        structures = _extract_labels(as_volume(source, name), name)
        if isinstance(source, sitk.Image) and source.HasMetaDataKey(LABEL_NAMES):
            names = json.loads(source.GetMetaData(LABEL_NAMES))
            structures = [replace(s, name=names.get(s.name) or s.name) for s in structures]
    if not any(structure.mask.array.any() for structure in structures):
        raise InputError(f"{name} is empty; give one with non-zero voxels.")
    return structures


class MaskBoxes:
    """The bounding boxes of cropped masks, whose voxels are aligned with `grid`."""

    def __init__(self, masks: Sequence[Volume], grid: Grid) -> None:
        self._masks = masks
        self._lows = grid.index([mask.grid.origin for mask in masks]).round().astype(int)[:, ::-1]
        self._highs = self._lows + [mask.grid.shape for mask in masks]

    def find_earlier_overlaps(self, index: int) -> Array:
        """The indices below `index` of the masks whose boxes intersect its box."""
        starts = np.maximum(self._lows[:index], self._lows[index])
        return np.flatnonzero((starts < np.minimum(self._highs[:index], self._highs[index])).all(1))

    def get_overlap_views(self, *pair: int) -> list[Array]:
        """Views of two masks, by index, in the intersection of their boxes."""
        start, stop = self._lows[[*pair]].max(axis=0), self._highs[[*pair]].min(axis=0)
        return [self._masks[i].array[tuple(map(slice, start - self._lows[i], stop - self._lows[i]))] for i in pair]


def assign_layers(masks: Sequence[Volume], grid: Grid) -> Array:
    """For masks aligned with `grid`, the index of the first layer in which each overlaps no earlier one."""
    boxes, layers = MaskBoxes(masks, grid), np.zeros(len(masks), int)
    for index in range(len(masks)):
        occupied = set()
        for other in boxes.find_earlier_overlaps(index):
            if layers[other] not in occupied and np.logical_and(*boxes.get_overlap_views(index, other)).any():
                occupied.add(layers[other])
        layers[index] = next(layer for layer in itertools.count() if layer not in occupied)
    return layers


def assign_label_values(layers: Array, structures: Sequence[Structure]) -> list[int]:
    """Each structure's value in its layer. Unique labels are kept."""
    values = [structure.label or 0 for structure in structures]
    if 0 in values or len(set(values)) < len(values):
        values = list(range(1, len(structures) + 1))
        if len(values) > np.iinfo(np.uint8).max:  # counted layer by layer, they fit in a byte
            values = [int((layers[: i + 1] == layer).sum()) for i, layer in enumerate(layers)]
    return values


def build_label_layers(structures: Sequence[Structure], grid: Grid) -> tuple[Array, list[tuple[int, int]]]:
    """Label maps [z, y, x, layer] without overlaps, and each structure's layer and value."""
    parts = [grid.crop_to_points(structure.mask.grid.corners) for structure in structures]
    masks = [
        Volume(resample_mask(s.mask, part).astype(bool, copy=False), part)
        for s, part in zip(structures, parts, strict=True)
    ]
    layers = assign_layers(masks, grid)
    values = assign_label_values(layers, structures)
    labels = np.zeros((*grid.shape, layers.max() + 1), np.min_scalar_type(max(values)))
    for structure, mask, layer, value in zip(structures, masks, layers, values, strict=True):
        labels[(*grid.get_bounding_box(structure.mask.grid.corners), layer)][mask.array] = value
    return labels, list(zip(layers.tolist(), values, strict=True))


def are_grids_aligned(first: Grid, second: Grid) -> bool:
    """Whether the grids differ only by their extent and a shift of whole voxels."""
    steps = second.to_index @ first.to_world
    return bool(np.abs(steps - build_affine(np.eye(3), steps[:3, 3].round())).max() <= 1e-6)


def resample_mask(mask: Volume, grid: Grid) -> Array:
    """The array of `mask` on `grid`, by nearest neighbour; 0 outside. It is no copy if the grids match."""
    if grid.voxel_count == 0:
        return np.zeros(grid.shape, mask.array.dtype)
    if grid.matches(mask.grid):
        return mask.array
    if are_grids_aligned(mask.grid, grid):
        copy = Volume(np.zeros(grid.shape, mask.array.dtype), grid)
        if (overlap := mask.crop_to_points(grid.corners).array).size:
            copy.crop_to_points(mask.grid.corners).array[:] = overlap
        return copy.array
    # A centre on the face between two voxels must go to the same one in every mask, or adjacent masks leave a gap.
    shifted = Grid((1, 1, 1), build_affine(grid.axes, grid.origin + _TIE_OFFSET_VOXELS * mask.grid.axes.sum(axis=1)))
    reference = Volume(np.zeros((1, 1, 1), np.uint8), shifted).to_image()
    resampler = sitk.ResampleImageFilter()
    resampler.SetReferenceImage(reference)
    resampler.SetSize(grid.size)
    resampler.SetInterpolator(sitk.sitkNearestNeighbor)
    return sitk.GetArrayFromImage(resampler.Execute(mask.to_image())).astype(mask.array.dtype)


def compute_common_grid(structures: Sequence[Structure]) -> Grid:
    """The grid of the finest structure, extended to contain all."""
    filled = [structure.mask.grid for structure in structures if structure.mask.array.any()]
    finest = min(filled or [structures[0].mask.grid], key=lambda grid: grid.voxel_mm3)
    return finest.extend_to_points(np.concatenate([grid.corners for grid in filled or [finest]]))


def build_label_map(structures: Sequence[Structure], values: Sequence[int], grid: Grid) -> Volume:
    """A label map on `grid` with one of `values` for each structure. Later structures overwrite earlier ones."""
    labels = Volume(np.zeros(grid.shape, np.min_scalar_type(max(values, default=0))), grid)
    for structure, value in zip(structures, values, strict=True):
        part = labels.crop_to_points(structure.mask.grid.corners)
        part.array[resample_mask(structure.mask, part.grid)] = value
    return labels


def is_label_array(array: Array) -> bool:
    """Whether the values are non-negative integers that are few, or form constant regions with sharp edges."""
    if (array[tuple(slice(None, None, 1 + n // _COARSE_SAMPLE_COUNT) for n in array.shape)] < 0).any():
        return False
    rng = np.random.default_rng(0)  # regular samples could alias with regular labels
    flat = rng.integers(array.size, size=_SAMPLE_COUNT) if array.size > _SAMPLE_COUNT else range(array.size)
    indices = np.array(np.unravel_index(np.sort(flat), array.shape))
    indices = indices[:, np.isfinite(array[tuple(indices)])]
    samples = array[tuple(indices)].astype(float)
    values = np.unique(samples)
    if len(values) > MAX_LABEL_COUNT or ((values < 0) | (values != values.round())).any():
        return False
    if len(values) <= _MAX_UNCHECKED_VALUE_COUNT:
        return True
    value_indices = np.searchsorted(values, samples)
    pair_counts, equal_counts, nonzero_steps = np.zeros(len(values)), np.zeros(len(values)), []
    for axis, length in enumerate(array.shape):
        has_neighbour = indices[axis] < length - 1
        neighbours = indices[:, has_neighbour]
        neighbours[axis] += 1
        steps = np.abs(array[tuple(neighbours)] - samples[has_neighbour])
        pair_counts += np.bincount(value_indices[has_neighbour], minlength=len(values))
        equal_counts += np.bincount(value_indices[has_neighbour], steps == 0, len(values))
        nonzero_steps.append(steps[steps > 0])
    is_solid = np.median(equal_counts / pair_counts.clip(1)) > _MIN_EQUAL_NEIGHBOUR_FRACTION
    return bool(is_solid and np.mean(np.concatenate(nonzero_steps) == 1) < _MAX_UNIT_STEP_FRACTION)


def subsample_mask_points(mask: Volume, count: int = 5000) -> Array:
    """The centres (n, 3), in LPS mm, of about `count` evenly spaced voxels of `mask`."""
    step = max(1, int(np.cbrt(np.count_nonzero(mask.array) / count) + 0.5))
    sparse = mask.crop((slice(None, None, step),) * 3)
    return sparse.grid.get_points(sparse.array) if sparse.array.any() else mask.grid.get_points(mask.array)
