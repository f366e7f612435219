"""The outputs of a complete series, which become files or nodes."""

from dataclasses import replace
from functools import partial

import numpy as np

from lungreg.core.provenance import Provenance
from lungreg.core.structures.structure import compute_common_grid
from lungreg.core.volume import Volume
from lungreg.dose.accumulation import build_statistics_outputs
from lungreg.io.segmentations import Structures
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.thread_pool import run_concurrently
from lungreg.tasks.outputs import DicomFiles, DicomReference, Output, PerPhase, Plot, PointsOutput, Segmentation

from .result import Tracking

_DESCRIPTIONS = {"mid_position": "Mid-position CT", "average": "Average CT", "mip": "Maximum-intensity CT"}


def build_tracking_outputs(tracking: Tracking) -> dict[str, Output]:
    """All outputs but the transforms and the phase table, which a cancelled run has too."""
    outputs: dict[str, Output] = {}
    if not tracking.quality.failed:
        builders = _build_motion_outputs, _build_image_outputs, _build_ventilation_outputs
        for built in run_concurrently([partial(build_outputs, tracking) for build_outputs in builders]):
            outputs |= built
        if tracking.dose_volume is not None:
            outputs["dose"] = tracking.dose_volume
        if tracking.structures:
            outputs |= build_statistics_outputs(tracking.dose_volume, tracking.structures[tracking.reference])
    if "dicom" in tracking.optional_outputs:
        outputs |= _build_dicom_outputs(tracking, outputs)
    return outputs


def _build_motion_outputs(tracking: Tracking) -> dict[str, Output]:
    outputs: dict[str, Output] = {}
    if tracking.structures:
        pairs = zip(tracking.structures, tracking, strict=True)
        segmentations = (Segmentation(structures, each.moving_grid, cropped=True) for structures, each in pairs)
        outputs["structures"] = PerPhase(dict(enumerate(segmentations)))
    if tracking.itv:
        outputs["itv"] = Segmentation(tracking.itv, tracking.grid, cropped=True)
    for name, ptvs in (("ptv", tracking.ptv), ("mid_position_ptv", tracking.mid_position_ptv)):
        if ptvs:
            outputs[name] = Segmentation(ptvs, compute_common_grid(ptvs), cropped=True)
    for name, table in (("gating", tracking.gating_table), ("mid_position_margins", tracking.mid_position_margins)):
        if table is not None:
            outputs[name] = table
    if tracking.points is not None:
        outputs["points"] = PerPhase(dict(enumerate(map(PointsOutput, tracking.points))))
    if (paths := tracking.paths) is not None:
        outputs["motion"], outputs["motion_range"] = paths.to_table(), paths.build_range_table()
        outputs["distances"] = Plot(paths.build_distance_table(), "Distance from the reference (mm)")
    return outputs


def _build_image_outputs(tracking: Tracking) -> dict[str, Output]:
    outputs: dict[str, Output] = {}
    if "mid_position" in tracking.optional_outputs:
        outputs["mid_position"] = _cast_like(tracking.compute_mid_position_volume(None, None), tracking.reference_scan)
        outputs["mid_position_transform"] = tracking.mid_position_mappings[0]
        if tracking.structures:
            structures = tracking.mid_position_structures(tracking.structures[tracking.reference])
            outputs["mid_position_structures"] = Segmentation(structures, tracking.grid, cropped=True)
    if requested := [name for name in ("average", "mip") if name in tracking.optional_outputs]:
        projections = tracking.compute_projections()
        outputs |= {name: _cast_like(projections[name], tracking.reference_scan) for name in requested}
    return outputs


def _cast_like(volume: Volume, scan: Volume) -> Volume:
    """Round to the integer type of `scan`, if it has one, which halves the file size."""
    if scan.array.dtype.kind not in "iu":
        return volume
    rounded = np.empty(volume.grid.shape, scan.array.dtype)
    return volume.with_values(np.rint(volume.array, out=rounded, casting="unsafe"))


def _build_ventilation_outputs(tracking: Tracking) -> dict[str, Output]:
    if (ventilation := tracking.ventilation_map) is None:
        return {}
    image = replace(ventilation.specific_ventilation, provenance=Provenance(quality=ventilation.quality))
    outputs: dict[str, Output] = {"ventilation": image, "ventilation_regions": tracking.ventilation_table()}
    lobes, quality = tracking.assessed_regions
    if lobes and quality is not None:
        lobes = Structures(replace(lobe, provenance=Provenance(quality=quality)) for lobe in lobes)
        outputs["ventilation_lobes"] = Segmentation(lobes, tracking.grid, cropped=True)
    if structures := ventilation.unreliable_structures:
        outputs["ventilation_unreliable"] = Segmentation(structures, image.grid, cropped=True)
    return outputs


def _build_dicom_outputs(tracking: Tracking, native_outputs: dict[str, Output]) -> dict[str, Output]:
    files, scans = DicomFiles(), [DicomReference(each.moving_grid, each.provenances[1].path) for each in tracking]
    reference = scans[tracking.reference]
    registrations: dict[int, Output] = {
        index: files.export_registration(each.mapping, reference, scans[index])
        for index, each in enumerate(tracking)
        if index != tracking.reference and not each.quality.failed
    }
    outputs: dict[str, Output] = {"registration.dcm": PerPhase(registrations)}
    if tracking.dose_volume is not None:
        outputs["dose.dcm"] = files.export_dose(tracking.dose_volume, reference)
    itvs, window = tracking.planned_itv, tracking.gating_window
    if by_phase := tracking.structures:
        structures = [*by_phase[tracking.reference], *itvs, *tracking.ptv]
        outputs["itv.dcm"] = files.export_structures(structures, reference, f"ITV {window.label}" if window else "ITV")
        exports = map(files.export_structures, by_phase, scans, (f"On {name}" for name in tracking.names))
        outputs["structures.dcm"] = PerPhase(dict(enumerate(exports)))
    for name, title in _DESCRIPTIONS.items():
        description = f"{title}, gated {window.label}" if window else title
        if isinstance(image := native_outputs.get(name), Volume) and tracking.is_ct:
            outputs[f"{name}_ct"], scan = files.export_ct(image, reference, description)
            segmentation = native_outputs.get(f"{name}_structures")
            # The ITV and the PTVs are fixed in room coordinates, so they are valid on every image of the series.
            ptvs = tracking.mid_position_ptv if name == "mid_position" else tracking.ptv
            if structures := [*getattr(segmentation, "structures", ()), *itvs, *ptvs]:
                outputs[f"{name}_structures.dcm"] = files.export_structures(structures, scan, description)
            if isinstance(mapping := native_outputs.get(f"{name}_transform"), Mapping):
                outputs[f"{name}_registration.dcm"] = files.export_registration(mapping, reference, scan)
    return outputs
