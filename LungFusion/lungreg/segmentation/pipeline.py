"""The stages of `segment_lobes`, and the measurement of the fissures between given lobes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.progress import SILENT, Progress
from lungreg.core.quality import Finding
from lungreg.core.structures.structure import Structure, resample_mask
from lungreg.core.validation import as_scan
from lungreg.core.volume import Volume
from lungreg.io.inputs import load_image
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.thread_pool import map_parallel
from lungreg.tasks.outputs import DicomReference

from .completeness import Fissure
from .fissures.fit import fit_labelled_fissure
from .fissures.prior import LEFT_LOBE_SETS, RIGHT_LOBE_SETS, fit_lung_models
from .fissures.sheets import LungTexture, measure_band
from .fissures.surface import (
    FISSURE_LABELS,
    LungPrior,
    Surface,
    compute_height_map,
    find_fissure_points,
    fit_surface_to_points,
)
from .lobe_names import LOBES
from .lungs import LEFT, RIGHT
from .outline import build_lung_volume, outline_lungs
from .quality import MAX_SHAPE_ERROR, assess_lung
from .report import build_lobe_report
from .result import LobeSegmentation, LungMeasurements, load_fissure_points
from .scan import PreparedScan

_LOBE_SETS: dict[int, Sequence[tuple[int, ...]]] = {LEFT: LEFT_LOBE_SETS, RIGHT: RIGHT_LOBE_SETS}
_SIDE_NAMES = {LEFT: "left", RIGHT: "right"}
_SEARCH_RADIUS_MM = 60  # six standard deviations of the prior
_LABELLED_RADIUS_MM = 25  # around a given fissure: enough parenchyma to compare it with
_MIN_FACE_COUNT = 50  # between two given lobes, for them to have a fissure
# Of the shape errors without a lobe and with all. Of 144 held-out lungs, no complete one is below 1.
_ABSENT_ERROR_RATIO = 0.87


def _select_prior(scan: PreparedScan, lung: Volume, side: int, absent: Collection[str]) -> LungPrior:
    """Return the model of the lobes that are not `absent`; if that names none of them, the best for the mask `lung`."""
    coarse = scan.downsampled
    mask = coarse.with_values(resample_mask(lung, coarse.grid))
    has_data, lobe_sets = ~np.isnan(coarse.array), _LOBE_SETS[side]
    if "none" in absent or any(LOBES[label - 1] in absent for label in lobe_sets[0]):
        lobe_sets = [tuple(label for label in lobe_sets[0] if LOBES[label - 1] not in absent)]
    complete, *others = fit_lung_models(mask, has_data, lobe_sets)
    best = min(others, key=lambda prior: prior.shape_error, default=complete)
    max_ratio = _ABSENT_ERROR_RATIO * min(complete.coverage, best.coverage)  # a truncated lung fits many shapes
    return best if best.shape_error < min(max_ratio * complete.shape_error, MAX_SHAPE_ERROR) else complete


def _measure_lung(ct: Volume, lung: Volume, prior: LungPrior, grid: Grid) -> LungMeasurements:
    """Measure `ct` in the mask `lung`, which is on a box of its grid, and resample that mask to a box of `grid`."""
    bands = {}
    if prior.frames:
        texture = LungTexture.from_ct(ct.crop_to_points(lung.grid.corners), lung.array)
        for index, (name, frame) in enumerate(prior.frames.items()):
            expected = Surface(frame, compute_height_map(prior.get_distribution(index).mean))
            bands[name] = measure_band(texture, expected, _SEARCH_RADIUS_MM)
    mask = Volume(np.zeros((box := grid.crop_to_points(lung.grid.corners)).shape, bool), box)
    aligned = mask.to_axis_aligned(lung.grid)
    np.greater(resample_separable(lung, aligned.grid).array, 0.5, out=aligned.array)
    return LungMeasurements(mask, prior, bands)


def compute_lobes(
    scan: PreparedScan,
    grid: Grid | None = None,
    *,
    points: Mapping[str, Array] | None = None,
    absent: Collection[str] = (),
    progress: Progress = SILENT,
) -> LobeSegmentation:
    """Segment the lobes of `scan`.

    Parameters
    ----------
    grid
        Of the result, parallel to the scan's; by default that of `scan.source`.
    points
        By fissure, the points (n, 3) in LPS mm through which it must pass.
    absent
        The names of absent lobes, or "none". In a lung without a named lobe they are inferred from its shape.
    """
    grid = grid or scan.source.grid
    progress(0, "Outlining the lungs")
    ct, masks = outline_lungs(scan)
    findings: list[Finding] = []
    priors = {}
    for side, (labels, *_) in _LOBE_SETS.items():
        location_mm = masks[side].grid.centre if side in masks else None
        if side in masks:
            if all(LOBES[label - 1] in absent for label in labels):
                raise InputError(
                    f"Every lobe of the {_SIDE_NAMES[side]} lung is named as absent, but the CT shows that lung; "
                    "check the side."
                )
            priors[side] = _select_prior(scan, masks[side], side, absent)
        findings += assess_lung(_SIDE_NAMES[side], labels, priors.get(side), absent, location_mm)
    progress(0.35, "Measuring the fissures")
    lungs = map_parallel(lambda side: _measure_lung(ct, masks[side], priors[side], grid), priors)
    progress(0.75, "Fitting the fissures")
    return LobeSegmentation.from_lungs(lungs, points or {}, grid, findings, float(scan.source.grid.spacing.max()))


def measure_fissures(scan: PreparedScan, labels: Volume) -> dict[str, Fissure]:
    """Measure the fissures between the given lobes `labels`: 1 LUL, 2 LLL, 3 RUL, 4 RML and 5 RLL, on any grid."""

    def measure_side(lobe_labels: tuple[int, ...]) -> list[Fissure]:
        lung = Structure.from_mask(
            "", labels.with_values((labels.array >= lobe_labels[0]) & (labels.array <= lobe_labels[-1]))
        ).mask
        part = labels.crop_to_points(lung.grid.corners)
        names = [name for name, (_, lower) in FISSURE_LABELS.items() if lower in lobe_labels]
        faces = {name: points for name in names if len(points := find_fissure_points(part, name)) >= _MIN_FACE_COUNT}
        if not faces:
            return []
        ct = build_lung_volume(scan, lung.grid.corners)
        texture, fissures = LungTexture.from_ct(ct, resample_mask(lung, ct.grid) & ~np.isnan(ct.array)), []
        for name, points in faces.items():
            surface, coefficients, extent = fit_surface_to_points(points)
            fit = fit_labelled_fissure(
                surface, coefficients, extent, measure_band(texture, surface, _LABELLED_RADIUS_MM)
            )
            fissures.append(Fissure.from_fit(name, fit, labels.grid, float(scan.source.grid.spacing.max())))
        return fissures

    sides = map_parallel(measure_side, (lobe_sets[0] for lobe_sets in _LOBE_SETS.values()))
    return {fissure.name: fissure for fissures in sides for fissure in fissures}


def run_lobe_segmentation(
    ct: Any, points: Mapping[str, Any], absent: Sequence[str] | None, dicom: bool, progress: Progress
) -> LobeSegmentation:
    """Validate the arguments of `segment_lobes`, and run it."""
    absent = [absent] if isinstance(absent, str) else absent or ()
    if "none" in absent and len(set(absent)) > 1:
        raise InputError(f"The absent lobes are {', '.join(absent)}; give either lobes or none.")
    volume = as_scan(load_image(ct), "The CT")
    if dicom and not volume.provenance.path:
        raise InputError("DICOM output needs the CT to be read from DICOM; give its directory.")
    positions = load_fissure_points(points, volume.grid)
    scan = PreparedScan.from_volume(volume)
    result = compute_lobes(scan, volume.grid, points=positions, absent=absent, progress=progress)
    progress(1)
    return replace(
        result,
        dicom_scan=DicomReference(volume.grid, volume.provenance.path) if dicom else None,
        make_report=partial(build_lobe_report, ct=scan.source, hu_offset=scan.hu_offset or 0.0),
    )
