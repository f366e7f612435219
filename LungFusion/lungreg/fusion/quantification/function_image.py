"""Quantifies a function image that no camera formed, such as an iodine map, where it lies on the CT."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.provenance import Acquisition
from lungreg.core.structures.structure import Structure, resample_mask
from lungreg.core.volume import Volume
from lungreg.fusion.analysis import RegionAnalysis, propagate_regions
from lungreg.fusion.anatomy.ct_anatomy import CtAnatomy
from lungreg.fusion.camera.tracer import Tracer
from lungreg.fusion.search import build_control_grid
from lungreg.fusion.settings import FunctionModality, FusionOptions
from lungreg.models.fit import build_identity_fit
from lungreg.numerics.filters import blur, resample_separable
from lungreg.numerics.interpolation import sample, warp
from lungreg.numerics.mapping import Mapping as Transform
from lungreg.segmentation.fissures.surface import FISSURE_LABELS
from lungreg.segmentation.scan import TISSUE_HU

from .counting import RegionCounts, compute_boundary_range, to_percents
from .regions import LungRegions
from .residual_activity import ResidualActivity

_MODALITY_BY_TAG: dict[str, FunctionModality] = {"NM": "spect", "PT": "pet", "CT": "map", "MR": "map"}
_MIN_CAMERA_PIXEL_MM = 1.5  # no whole-chest SPECT or PET has finer pixels
_MIN_MAP_SLOPE_PER_MM = 0.125  # of the lungs' level; an edge blurred by 8 mm FWHM is less steep
_MIN_MAP_OUTSIDE_RATIO = 0.5  # of the mediastinum's level to the lungs'; blood pool, which no V/Q tracer has
_FILL_VALUE = -500  # lower values are a CT's padding
_FISSURE_ERROR_MM = 1.0  # the range of a map stands for a fissure that is drawn this far off
_SMOOTHING_MM = 4.0  # a sigma that removes noise and vessels from the maps of function


def resolve_modality(
    images: Mapping[str, Volume], anatomy: CtAnatomy, options: FusionOptions
) -> tuple[FunctionModality, str]:
    """Return "spect", "pet" or "map", and its source: "user", "tags", "image" or "default"."""
    if options.modality != "auto":
        return options.modality, "user"
    tagged = {
        _MODALITY_BY_TAG[tag] for image in images.values() if (tag := image.provenance.modality) in _MODALITY_BY_TAG
    }
    if len(tagged) > 1:
        raise InputError("The ventilation and the perfusion are of different modalities; fuse each on its own.")
    if tagged:
        return tagged.pop(), "tags"
    if options.method == "none" and all(_resembles_map(image, anatomy) for image in images.values()):
        return "map", "image"
    return "spect", "default"


def _resembles_map(image: Volume, anatomy: CtAnatomy) -> bool:
    """Whether `image` has a CT's voxels, and either sharp edges or a bright mediastinum."""
    spacing = image.grid.spacing
    if not (np.allclose(np.sort(spacing), np.sort(anatomy.ct.grid.spacing)) or spacing.min() < _MIN_CAMERA_PIXEL_MM):
        return False
    points = anatomy.lobes.shape.points
    roi = image.crop_to_points(Grid.from_points(points, image.grid.axes, 10).corners)
    if min(roi.array.shape) < 2:
        return False
    roi = _mask_fill(roi)
    level = float(np.nanpercentile(sample(roi, points), 75))
    slope = np.nanpercentile(np.abs(np.diff(roi.array[::4], axis=2)), 99.5) / spacing[0]
    central = np.median(points, axis=0) + np.outer(np.linspace(-30, 30, 13), (0, 0, 1))
    central[:, 0] = np.ptp(points[:, 0]) / 2 + points[:, 0].min()
    is_sharp = not slope <= _MIN_MAP_SLOPE_PER_MM * level or np.isnan(roi.array).mean() > 0.1
    return bool(is_sharp or np.nanmedian(sample(roi, central)) > _MIN_MAP_OUTSIDE_RATIO * level)


def _mask_fill(image: Volume) -> Volume:
    """Return float32 values, with NaN for padding and for what is not finite."""
    values = image.array.astype(np.float32)
    return image.with_values(np.where(np.isfinite(values) & (values > _FILL_VALUE), values, np.float32(np.nan)))


def validate_map_options(images: Mapping[str, Volume], anatomy: CtAnatomy, options: FusionOptions) -> None:
    """Raise `InputError` for what serves only a camera's image, and for a map in another frame of reference."""
    defaults = FusionOptions()
    for name in ("attenuation_corrected", "leftover", "resolution_mm", "model", "prior"):
        if getattr(options, name) != getattr(defaults, name):
            raise InputError(f"{name} has no effect on a function map; leave it out, or set modality to spect or pet.")
    frames = {image.provenance.frame for image in (anatomy.ct, *images.values())} - {""}
    if options.method == "mutual-information" or (len(frames) > 1 and options.method != "none"):
        raise InputError("A function map is not registered; give the CT that it was acquired with, and method none.")


def analyze_maps(anatomy: CtAnatomy, images: Mapping[str, Volume]) -> RegionAnalysis:
    """Sum each of `images`, by tracer, over the regions of `anatomy`."""
    regions, control_grid = anatomy.regions, build_control_grid(anatomy.regions)
    fractions, identity = regions.compute_fractions(control_grid.upsample(4)), Transform(after=np.eye(4))
    errors_mm = dict.fromkeys(FISSURE_LABELS, _FISSURE_ERROR_MM) | dict(anatomy.fissure_errors_mm)
    tracers, counts, cell_counts = {}, {}, {}
    for name, image in images.items():
        values = _mask_fill(image.crop_to_points(regions.shape.mask.grid.corners))
        if values.array.size == 0:
            raise InputError(f"The {name} map lies outside the lungs; give a map in the CT's frame of reference.")
        # Large vessels hold iodine, but exchange no gas.
        is_aerated = ~(
            warp(anatomy.ct.crop_to_points(values.grid.corners), values.grid).array > TISSUE_HU - anatomy.hu_offset
        )
        sums = _sum_regions(values, is_aerated, regions)
        if not sums[1].sum() > 0:
            raise InputError(f"The {name} map has no positive values in the lungs; give a map of function.")
        gain = _smooth_in_lungs(values, is_aerated, fractions)
        density = resample_separable(gain, control_grid).array
        total = float(np.sum(_mask_fill(image).array, dtype=float, where=image.array > _FILL_VALUE))
        counts[name] = RegionCounts(
            total=total,
            uncorrected=sums[0],
            percents=to_percents(sums[1].clip(0)),
            squared_range=compute_boundary_range(regions, control_grid, density, errors_mm),
            coverage_fraction=float(image.grid.contains(regions.shape.points).mean()),
            levels=np.ones(len(regions.names)),
            gain=gain,
            lung_activity=float(sums[1].sum()),
        )
        if partition := anatomy.partition:
            plain, aerated = _sum_regions(values, is_aerated, partition.cells)
            cell_range = compute_boundary_range(partition.cells, control_grid, density, errors_mm)
            percents = partition.distribute_percents(counts[name].percents, aerated.clip(0))[1]
            cell_counts[name] = replace(counts[name], uncorrected=plain, percents=percents, squared_range=cell_range)
        positive = image.with_values(np.fmax(_mask_fill(image).array, 0))
        tracers[name] = Tracer(name, positive.to_axis_aligned(), gain, None, [], 1.0, Acquisition())
    first = next(iter(tracers.values()))
    structures: list[Structure] = propagate_regions(regions, fractions, identity, identity, first.counts.grid)
    return RegionAnalysis(
        regions=regions,
        region_fractions=fractions,
        fit=build_identity_fit(control_grid),
        mapping=identity,
        structures=structures,
        resolution_mm=2.355 * _SMOOTHING_MM,
        tracers=tracers,
        counts=counts,
        cell_counts=cell_counts,
        leftover=ResidualActivity(),
    )


def _sum_regions(values: Volume, is_aerated: Array, regions: LungRegions) -> Array:
    """Return [2, region]: the sums of `values` over all of each region's voxels, and over its aerated ones."""
    sums = np.zeros((2, len(regions.structures)))
    for index, structure in enumerate(regions.structures):
        box = values.grid.get_bounding_box(structure.mask.grid.corners)
        part = values.crop(box)
        mask = resample_mask(structure.mask, part.grid) & ~np.isnan(part.array)
        sums[:, index] = part.array[mask].sum(dtype=float), part.array[mask & is_aerated[box]].sum(dtype=float)
    return sums


def _smooth_in_lungs(values: Volume, is_aerated: Array, fractions: Volume) -> Volume:
    """Return the local mean of the aerated lungs' `values` on the grid of `fractions` [z, y, x, region]."""
    valid_mask = is_aerated & ~np.isnan(values.array)
    coarse_grid = values.grid.with_spacing(np.maximum(values.grid.spacing, fractions.grid.spacing.min()))
    lungs, blurred = fractions.array.sum(axis=-1), []
    for array in (np.where(valid_mask, values.array, np.float32(0)), valid_mask):
        resampled = np.nan_to_num(
            warp(resample_separable(values.with_values(array), coarse_grid), fractions.grid).array
        )
        blurred.append(blur(resampled * lungs, _SMOOTHING_MM / fractions.grid.spacing))
    return fractions.with_values((blurred[0] / (blurred[1] + np.float32(1e-6))).clip(0))
