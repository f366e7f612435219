"""Tells apart the diagnostic CT, the scanner's own CT and the two tracers in a DICOM export, by their tags."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lungreg.core.errors import InputError
from lungreg.core.provenance import KRYPTON, XENON
from lungreg.io.dicom.catalogue import Series, find_series, format_series_list
from lungreg.io.dicom.datasets import get_image_type, get_number, get_text
from lungreg.io.dicom.provenance import read_acquisition

TRACER_ROLES = "perfusion", "ventilation"
_TRACER_PATTERNS = {
    "perfusion": r"perf|(?<![a-z])(maa|q)(?![a-z])|macro|aggregat|makro",
    "ventilation": r"vent(?!r)|(?<![a-z])v(?![a-z])|technegas|galligas|aerosol|dtpa|pentetate|inhal",
}
_LOW_DOSE_PATTERN = r"low.?dose|(?<![a-z])(ld|ldct|ac|ctac|acct)(?![a-z])|atten"
_EXHALE_PATTERN = r"(?<![a-z])exp(i|\b)|exhal|exspi"
_MIN_CT_SLICE_COUNT = 20  # fewer are bolus tracking or a localizer


def _matches(pattern: str, series: Series) -> bool:
    return bool(re.search(pattern, get_text(series.header, "SeriesDescription").lower()))


def _identify_tracer(series: Series) -> str | None:
    """The series' own names come before the agent, since a one-day study may list both agents in either image."""
    acquisition = read_acquisition(series.header)
    if acquisition.nuclide in (KRYPTON, XENON):
        return "ventilation"
    names = [get_text(series.header, keyword).lower() for keyword in ("SeriesDescription", "ImageID")]
    for text in (*names, acquisition.agent):
        roles = [role for role, pattern in _TRACER_PATTERNS.items() if re.search(pattern, text)]
        if len(roles) == 1:
            return roles[0]
    return None


def _select_best(candidates: Sequence[Series], get_rank: Callable[[Series], Any], role: str) -> Series:
    """Return the candidate of the lowest rank; a tie is an `InputError`."""
    best_rank = min(map(get_rank, candidates))
    best = [series for series in candidates if get_rank(series) == best_rank]
    if len(best) > 1:
        raise InputError(
            f"The tags do not tell which of {format_series_list(best)} is {role}; "
            f"give {role} with its number, as in {best[0].path}"
        )
    return best[0]


def _select_tracers(scans: Sequence[Series], roles: Sequence[str], is_required: bool) -> dict[str, Series]:
    """Select a series for each of `roles`. Unless `is_required`, one of the two tracers may be absent."""
    groups = {role: [series for series in scans if _identify_tracer(series) == role] for role in TRACER_ROLES}
    unnamed = [series for series in scans if _identify_tracer(series) is None]
    if is_required and len(roles) == 1 and not any(groups.values()):
        groups[roles[0]], unnamed = unnamed, []
    missing = [role for role in roles if not groups[role]]
    if missing and (is_required or unnamed or len(missing) == len(roles)):
        listed = f"none of {format_series_list(scans)}" if scans else "no reconstructed SPECT or PET"
        example = f", as in {(unnamed or scans)[0].path}" if scans else "."
        raise InputError(f"The tags name {listed} as the {missing[0]}; give each tracer's own series{example}")

    def is_corrected(series: Series) -> bool:
        return bool(read_acquisition(series.header).attenuation_corrected)

    # The two tracers are compared and subtracted, so they should be reconstructed alike.
    groups = {role: groups[role] for role in roles if groups[role]}
    prefer_corrected = all(any(map(is_corrected, group)) for group in groups.values())
    return {r: _select_best(g, lambda s: is_corrected(s) != prefer_corrected, r) for r, g in groups.items()}


def _rank_dose(series: Series) -> tuple[bool, float, float]:
    """Sorts a low-dose CT before a diagnostic one."""
    currents = [get_number(header, "XRayTubeCurrent") or 0 for header in series.headers]
    thickness_mm = get_number(series.header, "SliceThickness") or 0
    return not _matches(_LOW_DOSE_PATTERN, series), round(sum(currents) / len(currents), -1), -thickness_mm


def _rank_diagnostic_ct(series: Series) -> tuple[bool, float, int]:
    return _matches(_EXHALE_PATTERN, series), get_number(series.header, "SliceThickness") or 0, -series.slice_count


def _select_cts(cts: Sequence[Series], frames: set[str], roles: Sequence[str]) -> dict[str, Series]:
    """Select "ct", "spect_ct" or both. The scanner's own CT has one of the tracers' `frames` of reference."""
    if not cts:
        raise InputError(f"The DICOM export has no CT; give {roles[0]} as a path of its own.")
    own = [series for series in cts if get_text(series.header, "FrameOfReferenceUID").strip() in frames]
    if "ct" not in roles:
        return {"spect_ct": _select_best(own or cts, _rank_dose, "spect_ct")}
    selected = {}
    candidates = [series for series in cts if series not in own]
    if not candidates:  # both were acquired in one session, or there is only one
        lowest = min(map(_rank_dose, own))
        candidates = [series for series in own if _rank_dose(series) != lowest] or own
    selected["ct"] = _select_best(candidates, _rank_diagnostic_ct, "ct")
    if "spect_ct" in roles and (own := [series for series in own if series is not selected["ct"]]):
        selected["spect_ct"] = _select_best(own, _rank_dose, "spect_ct")
    return selected


def select_export_series(
    export: str | os.PathLike[str], given_roles: Sequence[str], absent_roles: Sequence[str], frames: set[str]
) -> Mapping[str, Series]:
    """Return the series for each role; empty if `export` has one image series alone.

    Parameters
    ----------
    given_roles
        The parameters of `fuse` that were given this directory.
    absent_roles
        Those that were not given at all. If the export is the CT, it supplies them where it can.
    frames
        The Frame of Reference UIDs of the tracers that come from elsewhere.
    """
    images = find_series(export, ("image",))
    if len(images) < 2:
        return {}
    scans = [s for s in images if s.header.Modality in ("NM", "PT") and "TRANSMISSION" not in get_image_type(s.header)]
    cts = [s for s in images if s.header.Modality == "CT" and s.slice_count >= _MIN_CT_SLICE_COUNT]
    selected: dict[str, Series] = {}
    if roles := [role for role in TRACER_ROLES if role in given_roles]:
        selected = _select_tracers(scans, roles, is_required=True)
    elif "ct" in given_roles and set(TRACER_ROLES) <= set(absent_roles):
        selected = _select_tracers(scans, TRACER_ROLES, is_required=False)
    frames = frames | {get_text(series.header, "FrameOfReferenceUID").strip() for series in selected.values()}
    if roles := [role for role in ("ct", "spect_ct") if role in given_roles]:
        selected |= _select_cts(cts, frames - {""}, [*roles, *{"spect_ct"} & set(absent_roles)])
        if "spect_ct" in given_roles and "spect_ct" not in selected:
            raise InputError(
                f"No second CT among {format_series_list(cts)} has the SPECT's frame of reference; "
                f"leave out spect_ct, or give it with its number, as in {cts[0].path}"
            )
    return selected
