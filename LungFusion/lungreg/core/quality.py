"""The verdict that every result carries, and the findings that it rests on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

type Verdict = Literal["good", "check", "failed"]
type Severity = Literal["note", "check", "failed"]

_SEVERITIES: tuple[Severity, ...] = ("failed", "check", "note")  # most severe first
_CONTEXT_TEMPLATES = {"subject": "{}: ", "input": "Inherited from {}: "}
UNCODED = "uncoded"  # of a finding in an output directory of version 1, or a scene of layout 2


@dataclass(frozen=True)
class Finding:
    """One observation about a result. Select it by `code`; its wording may change.

    Attributes
    ----------
    code
        Names the kind of finding, such as "lung_changed".
    severity
        "failed" or "check" sets the verdict. A "note" states an assumption.
    template
        A `str.format` template of `values`. `{location}` stands for `location_mm`.
    values
        Numbers, texts and tuples of texts, by name. "options" names the parameters that the remedy refers to.
    location_mm
        Where to look, in LPS, if the finding has a position.
    context
        Outermost first: ("subject", name) for the phase or structure that it is about, and
        ("input", name) for the input from which it was inherited.
    """

    code: str
    severity: Severity
    template: str = field(repr=False, compare=False)
    values: dict[str, Any] = field(default_factory=dict)
    location_mm: tuple[float, ...] | None = None
    context: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Finding:
        """The inverse of `to_record`. The stored message is shown as it is, never as a template."""
        template = record["message"].replace("{", "{{").replace("}", "}}")
        values = record.get("values", {})
        finding = _create_finding(record["code"], record["severity"], template, record.get("location_mm"), values)
        return replace(finding, context=tuple(map(tuple, record.get("context", ()))))

    def to_record(self) -> dict[str, Any]:
        """For JSON, with the message that it renders apart from its context."""
        record = {name: value for name, value in vars(self).items() if name != "template"}
        return record | {"message": replace(self, context=()).message}

    @property
    def message(self) -> str:
        """The sentence that reports and panels show."""
        values = {k: ", ".join(v) if isinstance(v, tuple) else v for k, v in self.values.items()}
        location = ", ".join(f"{mm:z.0f}" for mm in self.location_mm or ())
        prefixes = [_CONTEXT_TEMPLATES[kind].format(name) for kind, name in self.context]
        text = self.template.format_map({"location": f"({location}) mm"} | values)
        return "".join(prefix[0].upper() + prefix[1:] for prefix in prefixes) + text


def _create_finding(
    code: str, severity: Severity, template: str, location_mm: Any, values: Mapping[str, Any]
) -> Finding:
    """With numpy's numbers and lists converted, so that the finding can be stored as JSON."""
    native_values = {name: v.tolist() if hasattr(v, "tolist") else v for name, v in values.items()}
    native_values |= {name: tuple(value) for name, value in native_values.items() if isinstance(value, list)}
    location = None if location_mm is None else tuple(map(float, location_mm))
    return Finding(code, severity, template, native_values, location)


def create_failure(code: str, template: str, /, location_mm: Any = None, **values: Any) -> Finding:
    """A finding that makes the verdict `failed`. The arguments are the attributes of `Finding`."""
    return _create_finding(code, "failed", template, location_mm, values)


def create_warning(code: str, template: str, /, location_mm: Any = None, **values: Any) -> Finding:
    """A finding that makes the verdict `check`."""
    return _create_finding(code, "check", template, location_mm, values)


def create_note(code: str, template: str, /, location_mm: Any = None, **values: Any) -> Finding:
    """A finding that states an assumption, and leaves the verdict as it is."""
    return _create_finding(code, "note", template, location_mm, values)


@dataclass(frozen=True)
class Quality:
    """`good`: no sign of trouble. `check`: look where the reasons say. `failed`: do not use it.

    Attributes
    ----------
    verdict, reasons, notes
        Follow from `findings`. A note says what was assumed, and does not affect the verdict.
    figures
        The measurements that the verdict rests on, by key.
    findings
        Each reason and note with its code, values and location, the most severe first.
    """

    verdict: Verdict
    reasons: tuple[str, ...] = ()
    figures: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = field(default=(), kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.findings:
            texts = [(self.verdict, text) for text in self.reasons]
            texts += [("note", text) for text in self.notes]  # type: ignore[misc]
            uncoded = (Finding(UNCODED, kind, "{text}", {"text": text}) for kind, text in texts)  # type: ignore[arg-type]
            object.__setattr__(self, "findings", tuple(uncoded))

    @classmethod
    def from_findings(cls, findings: Iterable[Finding], figures: Mapping[str, float] | None = None) -> Quality:
        """The verdict of the most severe finding. A finding that is repeated counts once."""
        unique: list[Finding] = []
        for finding in sorted(findings, key=lambda each: _SEVERITIES.index(each.severity)):
            unique += [finding] * (finding not in unique)
        worst = unique[0].severity if unique else "note"
        return cls(
            "good" if worst == "note" else worst,
            tuple(dict.fromkeys(f.message for f in unique if f.severity != "note")),
            {name: float(value) for name, value in (figures or {}).items()},
            tuple(dict.fromkeys(f.message for f in unique if f.severity == "note")),
            findings=tuple(unique),
        )

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Quality:
        """The inverse of `to_record`. Earlier formats stored only the sentences."""
        figures = record.get("figures", {})
        if record.get("findings"):
            return cls.from_findings(map(Finding.from_record, record["findings"]), figures)
        reasons, notes = (tuple(record.get(key, ())) for key in ("reasons", "notes"))
        return cls(record["verdict"], reasons, figures, notes)

    def to_record(self) -> dict[str, Any]:
        """For JSON."""
        return vars(self) | {"findings": [finding.to_record() for finding in self.findings]}

    def joined(self, *others: Quality) -> Quality:
        """The worst verdict, with all reasons, the gravest first."""
        parts = self, *others
        merged = Quality.from_findings(
            (finding for part in parts for finding in part.findings),
            {name: value for part in parts for name, value in part.figures.items()},
        )
        verdicts = {part.verdict for part in parts}
        return replace(merged, verdict=next((s for s in _SEVERITIES if s in verdicts), "good"))  # type: ignore[arg-type]

    def with_context(self, name: str, kind: Literal["subject", "input"] = "subject") -> Quality:
        """As part of another verdict: each reason names its phase, structure or input."""
        return Quality.from_findings(
            f if f.severity == "note" else replace(f, context=((kind, name), *f.context)) for f in self.findings
        )

    def select_reasons(self) -> Quality:
        """Without notes and figures: what a derived image, transform or structure inherits."""
        return Quality.from_findings(f for f in self.findings if f.severity != "note")

    @property
    def codes(self) -> tuple[str, ...]:
        """The code of each finding."""
        return tuple(finding.code for finding in self.findings)

    @property
    def ok(self) -> bool:
        return self.verdict == "good"

    @property
    def failed(self) -> bool:
        return self.verdict == "failed"

    def rows(self) -> list[tuple[str, str]]:
        """For the top of a table."""
        return [(key.capitalize(), text) for key, text in self.list_entries()]

    def list_entries(self) -> list[tuple[str, str]]:
        """The verdict, each reason and each note, with the keys "verdict", "reason" and "note"."""
        texts = {"verdict": (self.verdict,), "reason": self.reasons, "note": self.notes}
        return [(key, text) for key, each in texts.items() for text in each]

    def __str__(self) -> str:
        return " ".join([f"{self.verdict.capitalize()}.", *self.reasons, *self.notes])


GOOD = Quality("good")
