"""Loads and validates the inputs of `fuse`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lungreg.core.consistency import check_consistency
from lungreg.core.errors import InputError, require_range
from lungreg.core.provenance import get_provenance
from lungreg.core.quality import Finding, Quality, create_note
from lungreg.core.validation import as_scan
from lungreg.core.volume import Volume
from lungreg.fusion.quantification.surgery import validate_measures
from lungreg.io.dicom import is_dicom
from lungreg.io.inputs import is_path, load_image, load_structures
from lungreg.io.segmentations import Structures
from lungreg.models.settings import ModelSettings
from lungreg.numerics.thread_pool import map_parallel
from lungreg.segmentation.lobes import select_lobe_files
from lungreg.tasks.kinds import ImageInput, StructuresInput

from .settings import FusionOptions

_IMAGE_NAMES = {
    "perfusion": "perfusion image",
    "ventilation": "ventilation image",
    "ct": "CT",
    "spect_ct": "SPECT's own CT",
}


class FusionSources(NamedTuple):
    """The data arguments of `fuse`, before any file is read."""

    ct: ImageInput
    spect_ct: ImageInput | None
    tracers: Mapping[str, ImageInput | None]  # perfusion first
    lobes: StructuresInput | None
    regions: StructuresInput | None


@dataclass(frozen=True, eq=False)
class FusionInputs:
    """The loaded data, with the verdict on their consistency."""

    ct: Volume
    spect_ct: Volume | None
    images: dict[str, Volume]  # by tracer, perfusion first
    lobes: Structures | None
    regions: Structures | None
    consistency: Quality
    notes: tuple[Finding, ...]  # on the series that were selected from an export


def validate_options(options: FusionOptions, sources: FusionSources) -> None:
    """Raise `InputError` for an option that is out of range or would have no effect."""
    if options.attenuation_corrected not in (None, True, False):
        raise InputError("attenuation_corrected must be True, False or None.")
    if options.leftover is not None:
        require_range("The leftover", options.leftover, 0, 100)
    if options.resolution_mm is not None:
        require_range("The resolution in mm", options.resolution_mm, 3, 30)
    if options.method != "mutual-information" and options.prior != ModelSettings(options.prior.prior):
        raise InputError("Alpha and beta serve only the method mutual-information; leave them out.")
    if options.method == "none" and (options.model is not None or options.prior != ModelSettings()):
        raise InputError("Without a registration a model has no effect; leave it and its prior out.")
    if options.lobe_names and sources.lobes is None:
        raise InputError("The names of the lobes need their segmentation; give it.")
    if bool(options.remove) != any(value is not None for value in options.measures.values()):
        raise InputError("A prediction needs --remove together with --fev1 or --dlco; give both.")
    if options.obstructed and not options.remove:
        raise InputError("obstructed serves only a prediction; give --remove and --fev1 or --dlco, or leave it out.")
    validate_measures(options.measures)


def load_inputs(sources: FusionSources, options: FusionOptions) -> FusionInputs:
    """Read the images and the structures, and check that they belong together."""
    paths, notes = _select_series({**sources.tracers, "ct": sources.ct, "spect_ct": sources.spect_ct})
    roles = [role for role in _IMAGE_NAMES if paths[role] is not None or role == "ct"]
    if not set(roles) & set(sources.tracers):
        raise InputError("A fusion needs a ventilation or a perfusion image; give at least one.")
    if options.leftover is not None and not set(sources.tracers) <= set(roles):
        raise InputError("A leftover is subtracted between two tracers; give both, or leave it out.")
    has_other_fit = options.method == "mutual-information" or options.prior != ModelSettings()
    if "spect_ct" in roles and has_other_fit:
        raise InputError("With spect_ct the two CTs are registered; leave out prior and mutual-information.")
    loaded = map_parallel(lambda role: as_scan(load_image(paths[role]), f"The {_IMAGE_NAMES[role]}"), roles)
    images, lobes, regions = dict(zip(roles, loaded, strict=True)), None, None
    if sources.lobes is not None:
        lobe_input = sources.lobes if options.lobe_names else select_lobe_files(sources.lobes)
        lobes = load_structures(lobe_input, "The segmentation of the lobes")
    if sources.regions is not None:
        regions = load_structures(sources.regions, "The regions")
    consistency = check_consistency(
        {"the CT": images["ct"]} | {f"the {_IMAGE_NAMES[role]}": image for role, image in images.items()},
        [("the lobes", lobes, "the CT"), ("the regions", regions, "the CT")],
        allow_mismatch=options.allow_mismatch,
    )
    ct, spect_ct = images.pop("ct"), images.pop("spect_ct", None)
    frames = {image.provenance.frame for image in images.values()} - {""}
    if spect_ct and ct.provenance.frame in frames and spect_ct.provenance.frame not in {"", *frames}:
        raise InputError("ct has the SPECT's frame of reference, and spect_ct has not; exchange the two.")
    return FusionInputs(ct, spect_ct, images, lobes, regions, consistency, notes)


def _select_series(sources: dict[str, Any]) -> tuple[dict[str, Any], tuple[Finding, ...]]:
    """Replace each DICOM directory with several series by the one for its role, and describe the selection."""
    exports: dict[str, list[str]] = {}
    for role, source in sources.items():
        if is_path(source) and os.path.isdir(source) and is_dicom(source):
            exports.setdefault(os.path.realpath(source), []).append(role)
    if not exports:
        return sources, ()
    from .series_selection import TRACER_ROLES, select_export_series  # imports pydicom

    sources, selection = dict(sources), []
    for roles in sorted(exports.values(), key=lambda roles: set(roles).isdisjoint(TRACER_ROLES)):  # tracers first
        if not set(roles).isdisjoint(("ct", "spect_ct")):  # their selection needs the tracers' frames
            sources |= {role: load_image(sources[role]) for role in TRACER_ROLES if role not in roles}
        frames = {get_provenance(sources[role]).frame for role in TRACER_ROLES}
        absent_roles = [role for role, source in sources.items() if source is None]
        for role, series in select_export_series(sources[roles[0]], roles, absent_roles, frames).items():
            sources[role] = series.path
            selection.append(f"#{series.number} as the {_IMAGE_NAMES[role]}")
    note = create_note("series_selected", "By their DICOM tags, these series were taken: {series}.", series=selection)
    return sources, (note,) * bool(selection)
