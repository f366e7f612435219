"""The findings on an export. They name patients and series by their numbers alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from lungreg.core.quality import Finding, create_note, create_warning
from lungreg.io.dicom.datasets import group_by

from .entries import Entry
from .scanning import ExportFiles, PatientFiles, split_name

_AMBIGUITIES = {
    "doses": "A plan has several alternative doses among {series}",
    "structures": "No single structure set belongs to {series}",
    "plans": "{series} may belong to several plans",
    "fractions": "No RTPLAN gives the number of fractions for {series}",
    "tracer": "No header names lung perfusion or ventilation for {series}",
    "reconstructions": "One tracer has several reconstructions among {series}",
    "ct": "No CT is close in time to {series}",
}


def create_ambiguity_warning(subject: str, entries: Sequence[Entry]) -> Finding:
    """That no case could be made of `entries`. `subject` is what is ambiguous or absent."""
    template = f"{_AMBIGUITIES[subject]}, so no case is listed; add one with the references in series.csv."
    return create_warning(f"inventory_{subject}_unresolved", template, series=[entry.name for entry in entries])


def create_fractions_warning(scans: Sequence[Entry]) -> Finding:
    """That the case of the course with these `scans` is listed without its number of fractions."""
    template = "No RTPLAN gives the number of fractions for {series}; enter it under fractions in cases.csv."
    return create_warning("inventory_fractions_missing", template, series=[scan.name for scan in scans])


def merge_findings(findings: Iterable[Finding]) -> Iterator[Finding]:
    """One finding of each code for all its series, so that a cohort's verdict stays readable."""
    for first, *others in group_by(findings, lambda finding: finding.code).values():
        if "series" in first.values:
            yield replace(first, values={"series": tuple(n for f in (first, *others) for n in f.values["series"])})
        else:
            yield from (first, *others)


def assess_files(export: ExportFiles, *, with_paths: bool) -> Iterator[Finding]:
    """Count the files that belong to no series."""
    if count := len(export.damaged_files):
        template = "Damaged DICOM files: {count}. " + ("They are {paths}." if with_paths else "identifiers lists them.")
        paths = [str(file) for file in export.damaged_files] if with_paths else []
        yield create_warning("inventory_files_damaged", template, count=count, paths=paths, options=["identifiers"])
    if export.other_file_count:
        yield create_note("inventory_other_files", "Files that are not DICOM: {count}.", count=export.other_file_count)


def assess_patient(name: str, patient: PatientFiles, entries: Sequence[Entry]) -> Iterator[Finding]:
    """Warn of series that cannot be used, and of one ID that may stand for two people."""
    if unusable := [entry.name for entry in entries if not entry.is_usable]:
        template = "{series} cannot be used, as with missing or repeated slices; export them again."
        yield create_warning("inventory_series_unusable", template, series=unusable)
    if len(set(map(split_name, patient.names))) > 1:
        template = "One patient ID has several names in {series}; check that the series are one person's."
        yield create_warning("inventory_names_differ", template, series=[name])
