"""Checks that a task's inputs are of one patient and in the expected frames of reference.

Messages name the inputs by their role, never by an identifier, since they reach reports.
"""

from collections.abc import Iterable, Mapping
from itertools import product

from .errors import InputError
from .provenance import UNKNOWN, Provenance, get_provenance
from .quality import GOOD, Finding, Quality, create_note, create_warning

# By the code of each finding that is an error unless `allow_mismatch` is set.
_REMEDIES = {
    "patient_mismatch": "give one patient's",
    "patient_and_frame_mismatch": "give one patient's",
    "frame_mismatch": "give those of that scan",
    "reference_mismatch": "give those of {scan}",
}


def list_provenances(source: object) -> list[Provenance]:
    """The known provenances of one input, or of each item of a list or a dict."""
    if isinstance(source, Provenance):
        return [source]
    if isinstance(source, Mapping):
        source = list(source.values())
    provenances = map(get_provenance, source if isinstance(source, list | tuple) else [source])
    return [provenance for provenance in provenances if provenance != UNKNOWN]


def get_inherited_quality(inputs: Mapping[str, object]) -> Quality:
    """The joined verdicts of the results that produced `inputs`, each with its input's name as context."""
    return GOOD.joined(
        *(
            provenance.quality.with_context(name, "input")
            for name, source in inputs.items()
            for provenance in list_provenances(source)
            if provenance.quality is not None
        )
    )


def find_referenced_scans(contours: object, scans: Mapping[str, object]) -> list[str]:
    """The names of the scans that the contours refer to. Phases may share a series, not a slice."""
    known = {name: provenances[0] for name, scan in scans.items() if (provenances := list_provenances(scan))}
    names: dict[str, None] = {}
    for provenance in list_provenances(contours):
        slices = set(provenance.referenced_images)
        by_slice = [name for name, scan in known.items() if not slices.isdisjoint(scan.images)]
        by_series = [name for name, scan in known.items() if scan.series in provenance.referenced_series]
        names |= dict.fromkeys(by_slice or (by_series if len(by_series) == 1 else ()))
    return list(names)


def check_consistency(
    scans: Mapping[str, object],
    attached: Iterable[tuple[str, object, str]] = (),
    *,
    allow_mismatch: bool = False,
    one_patient: bool = True,
) -> Quality:
    """Compare the inputs' patient IDs, frames of reference and referenced series.

    Parameters
    ----------
    scans
        Images or provenances, by name. Each may have a different frame of reference.
    attached
        (name, input, name of its scan) for contours and doses, which must be in that scan's frame.
    allow_mismatch
        Return a mismatch as a warning, instead of raising `InputError`.
    one_patient
        Whether to compare the scans with each other.

    Returns
    -------
    Quality
        The findings, after those that the inputs inherit.
    """
    findings, inputs = [], dict(scans)
    identified = [(name, each) for name, scan in scans.items() for each in list_provenances(scan) if each.patient]
    for name, provenance in identified[1:] if one_patient else ():
        findings += _compare_identifiers(name, provenance, *identified[0], is_scan=True)
    for name, source, scan_name in attached:
        inputs[name] = source
        for scan, provenance in product(list_provenances(scans[scan_name]), list_provenances(source)):
            findings += _compare_identifiers(name, provenance, scan_name, scan, is_scan=name in scans)
            findings += _compare_references(name, provenance, scan_name, scan, scans)
    if not allow_mismatch and (mismatch := next((f for f in findings if f.code in _REMEDIES), None)):
        raise InputError(
            f"{mismatch.message.removesuffix('.')}; {_REMEDIES[mismatch.code].format_map(mismatch.values)}, "
            "or pass allow_mismatch=True (--allow-mismatch) if they do belong together."
        )
    findings.sort(key=lambda finding: finding.code in _REMEDIES)
    return get_inherited_quality(inputs).joined(Quality.from_findings(findings))


def _compare_identifiers(
    name: str, provenance: Provenance, scan_name: str, scan: Provenance, *, is_scan: bool
) -> list[Finding]:
    """An empty identifier matches any other. Two scans of one patient may differ in their frames."""
    patient_differs = len({provenance.patient, scan.patient} - {""}) > 1
    frame_differs = len({provenance.frame, scan.frame} - {""}) > 1
    create = create_warning
    if patient_differs and scan.frame and provenance.frame == scan.frame:
        create, code, text = create_note, "patient_id_differs", "differ in patient ID, but share a frame of reference."
    elif patient_differs and frame_differs:
        code, text = "patient_and_frame_mismatch", "have different patient IDs and frames of reference."
    elif patient_differs:
        code, text = "patient_mismatch", "have different patient IDs."
    elif frame_differs and not is_scan:
        code, text = "frame_mismatch", "have different frames of reference."
    else:
        return []
    return [create(code, "{input} and {scan} " + text, input=name[0].upper() + name[1:], scan=scan_name)]


def _compare_references(
    name: str, provenance: Provenance, scan_name: str, scan: Provenance, scans: Mapping[str, object]
) -> list[Finding]:
    """Whether the series and images that `provenance` references are those of `scan`."""
    values = {"input": name[0].upper() + name[1:], "scan": scan_name}
    if referenced := find_referenced_scans(provenance, scans):
        template = "{input} refer to {referenced}, not to {scan}."
        mismatch = create_warning("reference_mismatch", template, referenced=referenced[0], **values)
        return [] if scan_name in referenced else [mismatch]
    if not (scan.series and (provenance.referenced_series or provenance.referenced_images)):
        return []
    known = [each for source in scans.values() for each in list_provenances(source)]
    if not any(each.series in provenance.referenced_series for each in known):
        # A frame of reference can hold different respiratory states only if it holds several scans.
        create = create_warning if sum(each.frame == scan.frame for each in known) > 1 else create_note
        template = "{input} refer to another scan, such as an average CT, and were taken as those of {scan}."
        return [create("reference_to_other_scan", template, **values)]
    template = "{input} refer to no single phase, and were taken as those of {scan}."
    return [create_warning("reference_ambiguous", template, **values)] if len(known) > 1 else []
