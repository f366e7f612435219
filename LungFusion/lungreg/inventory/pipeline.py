"""The stages of `build_inventory`, and its tables."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace

from lungreg.core.errors import InputError
from lungreg.core.progress import Progress
from lungreg.core.quality import Quality
from lungreg.core.table import Cell, Field, Table, create_fields
from lungreg.dose.structure_names import NameTable, get_name_key
from lungreg.io.paths import escape_undecodable, require_existing

from .cases import Case, CaseFinder
from .entries import Entry, list_entries
from .quality import assess_files, assess_patient, merge_findings
from .report import render_inventory_report
from .result import Inventory
from .scanning import PatientFiles, scan_export, split_name

type _Row = dict[str, Cell]  # by column key

_SCANNING_FRACTION = 0.4  # of the progress bar
_MIN_IDENTIFIER_LENGTH = 3  # a shorter part of a name may be a word such as "L"


def compile_inventory(args: SimpleNamespace) -> Inventory:
    """Run `build_inventory`. `args` has an attribute for each of its parameters."""
    progress = Progress(args.progress)
    if not isinstance(args.export, str | os.PathLike) or not require_existing(args.export).is_dir():
        raise InputError(f"The export {args.export} is not a directory; give the directory of the DICOM files.")
    root = Path(args.export).resolve()
    export = scan_export(root, progress.start_stage(0, _SCANNING_FRACTION))
    if not export.patients:
        raise InputError(f"{args.export} holds no readable DICOM files; give the directory of the export, unpacked.")
    findings, name_counts = list(assess_files(export, with_paths=args.identifiers)), Counter[str]()
    patient_rows: list[_Row] = []
    series_rows: list[_Row] = []
    case_rows: list[_Row] = []
    for index, patient in enumerate(export.patients):
        progress(_SCANNING_FRACTION + (1 - _SCANNING_FRACTION) * index / len(export.patients), "Linking series")
        name = f"P{index + 1:03}"
        entries = list_entries(root, patient, name)
        finder = CaseFinder(entries)
        cases = [case for case in finder.find_cases() if not args.tasks or case.task in args.tasks]
        findings += [*assess_patient(name, patient, entries), *finder.findings]
        patient_rows.append(_describe_patient(name, patient, entries, cases, args.identifiers))
        series_rows += _describe_series(name, entries, finder, args.identifiers)
        case_rows += _describe_cases(name, cases)
        names = dict.fromkeys(each for entry in entries for each in entry.structure_names if each)
        name_counts.update(each for each in names if args.identifiers or not _contains_identifier(each, patient))
    progress(1)
    case_keys = list(dict.fromkeys(["case", "task", "notes", *(key for row in case_rows for key in row)]))
    return Inventory(
        _build_table(create_fields(*patient_rows[0]), patient_rows),
        _build_table(create_fields(*series_rows[0]), series_rows),
        _build_table([Field(key, key) for key in case_keys], case_rows),
        _build_name_table(name_counts),
        quality=Quality.from_findings(merge_findings(findings)),
        make_report=render_inventory_report,
    )


def _build_table(fields: Sequence[Field], rows: Sequence[_Row]) -> Table:
    return Table.from_fields(
        fields, (["" if (cell := row.get(f.key)) is None else cell for f in fields] for row in rows)
    )


def _describe_patient(
    name: str, patient: PatientFiles, entries: Sequence[Entry], cases: Sequence[Case], with_identifiers: bool
) -> _Row:
    contents = ", ".join(f"{count} {kind}" for kind, count in Counter(entry.kind for entry in entries).items())
    row: _Row = {"patient": name, "contents": contents, "cases": len(cases)}
    if with_identifiers:
        names = " | ".join(" ".join(filter(None, each.split("^"))) for each in patient.names)
        row |= {"patient_id": patient.patient_id, "name": names, "birth_date": patient.birth_date}
    return row


def _describe_series(name: str, entries: Sequence[Entry], finder: CaseFinder, with_identifiers: bool) -> Iterator[_Row]:
    first_date = min((entry.date for entry in entries if entry.date), default=None)
    parents = dict(finder.scans_by_structures)
    for each in finder.treatments:
        parents |= dict.fromkeys(each.doses, each.plan or each.structures)
        parents |= {each.plan: each.structures} if each.plan else {}
    for entry in entries:
        parent = parents.get(entry)
        plan = parent if parent and parent.kind == "plan" else entry
        details = [f"{len(entry.provenances)} phases"] * (entry.kind == "4D CT")
        details += [f"{entry.slice_count} slices"] * bool(entry.slice_count)
        details += [f"{len(entry.structure_names)} structures"] * bool(entry.structure_names)
        details += [f"{entry.provenance.dose.scope} dose"] if entry.provenance.dose else []
        details += [f"{plan.fraction_count} fractions"] * bool(plan.fraction_count)
        row: _Row = {"patient": name, "series": entry.name, "kind": entry.kind}
        row["day"] = (entry.date - first_date).days if entry.date and first_date else None
        row["details"] = ", ".join(details + ["not usable"] * (not entry.is_usable))
        row["belongs_to"] = parent.name if parent else None
        if with_identifiers:
            row |= {"date": entry.date.isoformat() if entry.date else None, "description": entry.description}
            row |= {"label": plan.label, "path": escape_undecodable(entry.path)}
        yield row | {"reference": entry.reference}


def _describe_cases(name: str, cases: Sequence[Case]) -> Iterator[_Row]:
    counts = Counter[str]()
    for case in cases:
        counts[case.task] += 1
        inputs = {column: entries for column, entries in case.inputs.items() if entries}
        notes = "; ".join(f"{column} {' '.join(entry.name for entry in entries)}" for column, entries in inputs.items())
        row: _Row = {"case": f"{name}_{case.task}_{counts[case.task]}", "task": case.task, "notes": notes}
        row |= {"fractions": case.fraction_count} if case.task == "accumulate" else {}
        yield row | {column: "|".join(entry.reference for entry in entries) for column, entries in inputs.items()}


def _contains_identifier(text: str, patient: PatientFiles) -> bool:
    parts, words = split_name(" ".join(patient.names)), split_name(text)
    has_id = len(patient.patient_id) >= _MIN_IDENTIFIER_LENGTH and patient.patient_id.casefold() in text.casefold()
    return has_id or any(len(word) >= _MIN_IDENTIFIER_LENGTH and word in parts for word in words)


def _build_name_table(patient_counts: Counter[str]) -> Table:
    """Spellings that differ only in case or separators get the commonest as their standard name."""
    spellings: dict[str, str] = {}
    rows: list[tuple[str, str, int]] = []
    for name, count in patient_counts.most_common():
        standard = spellings.get(get_name_key(name)) or NameTable().get_standard_name(name)
        spellings.setdefault(get_name_key(name), standard)
        rows.append((spellings.setdefault(get_name_key(standard), standard), name, count))
    return Table.from_fields(create_fields("standard_name", "alias", "patients"), sorted(rows))
