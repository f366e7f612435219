"""Finds the cases in one patient's entries. Where the headers allow several readings, it lists none and says so."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date

from lungreg.core.consistency import find_referenced_scans
from lungreg.core.quality import Finding
from lungreg.io.dicom.datasets import group_by

from .entries import Entry
from .quality import create_ambiguity_warning, create_fractions_warning

# From the planning CT to the last fraction: four weeks of planning and delays, and five fractions a week. Our choice.
_MAX_PLANNING_DAYS, _DAYS_PER_FRACTION, _DEFAULT_FRACTION_COUNT = 28, 7 / 5, 35
_MIN_DAYS_PER_COURSE = 21  # a few fractions are often given on alternate days
_MAX_SPECT_TO_CT_DAYS = 90  # our choice
_TRACERS = "perfusion", "ventilation"


@dataclass(frozen=True)
class Case:
    """One row of a batch's list. `inputs` is by column."""

    task: str
    inputs: dict[str, Sequence[Entry]]
    fraction_count: int | None = None  # for a task that takes no RTPLAN


@dataclass(frozen=True, eq=False)
class Treatment:
    """The doses of one plan, with its contours, and if they are there its RTPLAN and its scan."""

    doses: list[Entry]
    structures: Entry
    plan: Entry | None
    scan: Entry | None

    @property
    def fraction_count(self) -> int | None:
        metadata = self.doses[0].provenance.dose
        return (metadata.fraction_count if metadata else None) or (self.plan.fraction_count if self.plan else None)


def _list_present(*entries: Entry | None) -> list[Entry]:
    return [entry for entry in entries if entry]


def _count_days(start: Entry, end: Entry) -> int | None:
    return (end.date - start.date).days if start.date and end.date else None


class CaseFinder:
    """Links one patient's entries by their references, frames of reference and dates.

    Attributes
    ----------
    scans_by_structures, treatments
        The scan on which each structure set was drawn, and each plan's doses with what they belong to.
    findings
        What could not be linked.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = [entry for entry in entries if entry.is_usable]
        self.findings: list[Finding] = []
        self.scans_by_structures = {each: self._find_scan(each) for each in self._select("structures")}
        self.treatments = list(self._iter_treatments())

    def _select(self, *kinds: str) -> list[Entry]:
        return [entry for entry in self._entries if entry.kind in kinds]

    def _find_scan(self, structures: Entry) -> Entry | None:
        scans, provenance = self._select("CT", "4D CT", "CBCT", "MR"), structures.provenance
        matches = [
            scan
            for scan in scans
            if any(find_referenced_scans(provenance, {"scan": phase}) for phase in scan.provenances)
        ]
        if not matches:  # as after an anonymizer has replaced the images' UIDs
            in_frame = [scan for scan in scans if provenance.frame and scan.provenance.frame == provenance.frame]
            cts = [scan for scan in in_frame if scan.kind == "CT"]
            is_unreferenced = not (provenance.referenced_series or provenance.referenced_images)
            matches = [ct for ct in cts if ct.date == structures.date] or cts or in_frame * is_unreferenced
        return matches[0] if len(matches) == 1 else None

    def _iter_treatments(self) -> Iterator[Treatment]:
        by_plan = group_by(self._select("dose"), lambda e: (e.provenance.dose and e.provenance.dose.plans) or e.name)
        for keys, doses in by_plan.items():
            plan = next((each for each in self._select("plan") if (each.key,) == keys), None)
            by_scope = group_by(doses, lambda each: each.provenance.dose and each.provenance.dose.scope)
            doses = next(by_scope[scope] for scope in ("plan", "sum", "beam", "session") if scope in by_scope)
            parts = {(m.fraction_group, m.beams) for each in doses if (m := each.provenance.dose)}
            in_frame = [s for s in self._select("structures") if s.provenance.frame == doses[0].provenance.frame]
            referenced = [s for s in self._select("structures") if plan and s.key in plan.linked_keys]
            if len(parts) < len(doses):
                self.findings.append(create_ambiguity_warning("doses", doses))
            elif len(candidates := referenced or in_frame) != 1:
                self.findings.append(create_ambiguity_warning("structures", doses))
            else:
                yield Treatment(doses, candidates[0], plan, self.scans_by_structures[candidates[0]])

    def find_cases(self) -> list[Case]:
        """The cases of every task."""
        courses = list(self._iter_accumulations())
        fraction_scans = {scan for case in courses for scan in case.inputs["fraction_scans"]}
        cases = [*self._iter_dose_cases(), *courses, *self._iter_registrations(fraction_scans), *self._iter_tracks()]
        return [*cases, *self._iter_fusions()]

    def _iter_dose_cases(self) -> Iterator[Case]:
        for each in self.treatments:
            if not each.fraction_count and (metadata := each.doses[0].provenance.dose) and metadata.scope == "session":
                self.findings.append(create_ambiguity_warning("fractions", each.doses))
                continue
            ct = each.scan if each.scan and each.scan.kind == "CT" else None
            inputs = {"dose": each.doses, "structures": [each.structures], "plans": _list_present(each.plan)}
            yield Case("dose", {**inputs, "ct": _list_present(ct)})

    def _iter_accumulations(self) -> Iterator[Case]:
        by_scan = group_by((t for t in self.treatments if t.scan and t.scan.kind == "CT"), lambda t: t.scan)
        planning_cts = sorted(filter(None, by_scan), key=lambda scan: scan.date or date.min)
        scans = [scan for scan in self._select("CT", "CBCT") if scan not in by_scan]

        def find_planning_ct(scan: Entry) -> Entry | None:
            earlier = [ct for ct in planning_cts if (_count_days(ct, scan) or 0) >= 0]
            return earlier[-1] if earlier and (scan.date or len(planning_cts) == 1) else None

        for ct, candidates in group_by(scans, find_planning_ct).items():
            if ct is None:
                continue
            treatment, *others = by_scan[ct]
            fraction_scans = [scan for scan in candidates if self._is_fraction_scan(scan, ct, treatment.plan)]
            if fraction_scans and others:
                self.findings.append(create_ambiguity_warning("plans", fraction_scans))
            elif fraction_scans:
                if not treatment.fraction_count:
                    self.findings.append(create_fractions_warning(fraction_scans))
                registrations = [each for scan in fraction_scans for each in self._find_registrations(ct, scan)]
                inputs = {"planning_ct": [ct], "fraction_scans": fraction_scans, "dose": treatment.doses}
                inputs |= {"structures": [treatment.structures], "registrations": list(dict.fromkeys(registrations))}
                yield Case("accumulate", {**inputs}, treatment.fraction_count)

    def _find_registrations(self, first: Entry, second: Entry) -> list[Entry]:
        frames = {first.provenance.frame, second.provenance.frame}
        return [each for each in self._select("registration") if len(frames) == 2 and frames <= each.linked_keys]

    def _is_fraction_scan(self, scan: Entry, planning_ct: Entry, plan: Entry | None) -> bool:
        """A CBCT during the course, or a CT of a later day from the planning CT's scanner."""
        fraction_count = (plan and plan.fraction_count) or _DEFAULT_FRACTION_COUNT
        days = _count_days(planning_ct, scan)
        if (days or 0) > _MAX_PLANNING_DAYS + max(_DAYS_PER_FRACTION * fraction_count, _MIN_DAYS_PER_COURSE):
            return False
        is_repeat = bool(days) and scan.device == planning_ct.device and not self._is_hybrid_ct(scan)
        return scan.kind == "CBCT" or is_repeat

    def _is_hybrid_ct(self, scan: Entry) -> bool:
        """Whether it was acquired with a SPECT or a PET."""
        emissions = self._select("PET", "SPECT", *_TRACERS)
        return any(_is_same_session(scan, emission) for emission in emissions)

    def _select_session_cts(self) -> list[Entry]:
        """One CT for each date and frame of reference: that with a plan, else contours, else the most slices."""
        planned, contoured = {each.scan for each in self.treatments}, set(self.scans_by_structures.values())
        sessions = group_by(self._select("CT"), lambda scan: (scan.date, scan.provenance.frame))
        return [max(cts, key=lambda c: (c in planned, c in contoured, c.slice_count)) for cts in sessions.values()]

    def _select_structures(self, scan: Entry) -> list[Entry]:
        """The structure set of `scan`, if it has exactly one or its plans use exactly one."""
        planned = list(dict.fromkeys(each.structures for each in self.treatments if each.scan is scan))
        candidates = planned or [each for each, drawn_on in self.scans_by_structures.items() if drawn_on is scan]
        return candidates if len(candidates) == 1 else []

    def _iter_registrations(self, fraction_scans: set[Entry]) -> Iterator[Case]:
        """Each earlier planning CT to the latest, with its dose; and each other CT to the next one."""
        treatments = sorted((t for t in self.treatments if t.scan and t.scan.kind == "CT"), key=_get_scan_date)
        planning_cts = [each.scan for each in treatments]
        for each in treatments:
            if each.scan is not planning_cts[-1]:
                inputs = {"fixed": _list_present(planning_cts[-1]), "moving": _list_present(each.scan)}
                yield Case("register", {**inputs, "structures": [each.structures], "dose": each.doses})
        cts = [ct for ct in self._select_session_cts() if ct not in fraction_scans]
        for moving, fixed in itertools.pairwise(ct for ct in cts if ct in planning_cts or not self._is_hybrid_ct(ct)):
            if not (moving in planning_cts and fixed in planning_cts):
                inputs = {"fixed": [fixed], "moving": [moving]}
                yield Case("register", {**inputs, "structures": self._select_structures(moving)})

    def _iter_tracks(self) -> Iterator[Case]:
        for scan in self._select("4D CT"):
            treatments = [each for each in self.treatments if each.scan is scan]
            doses = treatments[0].doses if len(treatments) == 1 else []
            yield Case("track", {"phases": [scan], "structures": self._select_structures(scan), "dose": doses})

    def _iter_fusions(self) -> Iterator[Case]:
        if unidentified := self._select("SPECT"):
            self.findings.append(create_ambiguity_warning("tracer", unidentified))
        for spects in group_by(self._select(*_TRACERS), lambda spect: spect.date).values():
            # Of several reconstructions, the one with attenuation correction.
            by_tracer = {
                tracer: [e for e in entries if e.provenance.acquisition.attenuation_corrected] or entries
                for tracer, entries in group_by(spects, lambda spect: str(spect.kind)).items()
            }
            cts = self._select_session_cts()
            hybrid_cts = [ct for ct in cts if any(_is_same_session(ct, spect) for spect in spects)]
            days = {ct: abs(_count_days(ct, spects[0]) or 0) for ct in cts if not self._is_hybrid_ct(ct)}
            recent = sorted((ct for ct in days if days[ct] <= _MAX_SPECT_TO_CT_DAYS), key=days.__getitem__)
            if any(len(entries) > 1 for entries in by_tracer.values()):
                self.findings.append(create_ambiguity_warning("reconstructions", spects))
            elif not (recent or hybrid_cts):
                self.findings.append(create_ambiguity_warning("ct", spects))
            else:
                spect_cts = hybrid_cts if recent and len(hybrid_cts) == 1 else []
                yield Case("fuse", {"ct": (recent or hybrid_cts)[:1], **by_tracer, "spect_ct": spect_cts})


def _get_scan_date(treatment: Treatment) -> date:
    return (treatment.scan and treatment.scan.date) or date.min


def _is_same_session(first: Entry, second: Entry) -> bool:
    frame = first.provenance.frame
    return bool(frame) and frame == second.provenance.frame and not _count_days(first, second)
