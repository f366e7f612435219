"""Parses the respiratory phase of a DICOM slice. Acquisition times do not identify it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self, cast

from pydicom.dataset import Dataset

from lungreg.core.phase import format_phase_label
from lungreg.io.dicom.datasets import get_optional, get_text

type PhaseKind = Literal["index", "percent", "in", "ex"]

_PERCENT = r"(?<![\d.])(?<!\d,)(?P<percent>\d{1,3}(?:[.,]\d+)?)\s*%"
_DIRECTION = r"(?<![a-z])(?P<direction>in|ex)(?:hal[a-z]*|s?p(?:ir[a-z]*)?)?(?![a-z])"
_PERCENT_LABELS = [
    re.compile(label, re.IGNORECASE)
    for label in (
        rf"(?<![a-z])(?:T\s*=|TRIGGER_DELAY)\s*{_PERCENT}",  # GE, Siemens
        rf"{_PERCENT}[\s_]*{_DIRECTION}",
        rf"{_DIRECTION}[\s_]*{_PERCENT}",
        _PERCENT,
    )
]
_NUMBER_LABEL = re.compile(
    r"(?i)(?<![a-z])(?:(?:phase|ph|bin)[ _-]?|CT_(?:RP_)?(?=\d[05])|T(?=\d0))(\d\d?)(?![\d.]|\s*%)"
)
# The range of all phases, the tolerance of one, and the strength of GE's reconstruction.
_OTHER_PERCENTS = re.compile(r"(?i)(?<![a-z\d.])\d{1,3}\s*%?\s*(->?|to)\s*\d+\s*%|(±|\+/?-|asir(-?v)?)\s*\d+\s*%")
_MULTI_PHASE_WORDS = re.compile(r"(?i)(?<![a-z])(t?mip|t?(min|max|avg|ave)-?ip|aip|avg|ave|average|mean)(?![a-z])")
_BREATH_WORDS = re.compile(
    r"(?i)(?<![a-z])(max|min|end|full|peak|mid)?[ _-]?(in|ex)(hal[a-z]*|s?p(ir[a-z]*)?)?(?![a-z])"
)
_EXPIRATION_OFFSET = 201  # minus the amplitude gives the position in expiration; 100% ex follows 100% in
_DIRECTION_BY_PHASE: dict[str, PhaseKind] = {"MINIMUM": "in", "INSPIRATION": "in", "MAXIMUM": "ex", "EXPIRATION": "ex"}


@dataclass(frozen=True)
class PhaseLabel:
    """A phase as a header states it. Labels sort by their position in the cycle.

    Attributes
    ----------
    number, kind
        A phase's "index", a "percent" of the cycle's duration, or a percentage of the depth of breath
        while breathing "in" or out ("ex").
    """

    number: float
    kind: PhaseKind = "index"

    @property
    def name(self) -> str:
        """Such as "40%", "25% ex" or "phase 3"."""
        if self.kind == "index":
            return format_phase_label(int(self.number))
        return f"{self.number:g}%" if self.kind == "percent" else f"{self.number:g}% {self.kind}"

    @property
    def position(self) -> float:
        """Rises through the cycle, whereas the depth of breath falls while breathing out."""
        return _EXPIRATION_OFFSET - self.number if self.kind == "ex" else self.number

    def __lt__(self, other: Self) -> bool:
        return self.position < other.position


def _from_respiratory_tag(header: Dataset) -> PhaseLabel | None:
    percent = get_optional(header, "NominalPercentageOfRespiratoryPhase")
    return None if percent is None else _create_percent_phase(float(percent), "percent")


def _from_respiratory_amplitude(header: Dataset) -> PhaseLabel | None:
    """The start of an amplitude bin, in percent of the depth of breath (PS3.3 C.7.6.16.2.17)."""
    amplitude = get_optional(header, "StartingRespiratoryAmplitude")
    direction = _DIRECTION_BY_PHASE.get(str(get_optional(header, "StartingRespiratoryPhase")))
    if amplitude is None or direction is None:
        return None
    return _create_percent_phase(float(amplitude), direction)


def _create_percent_phase(percent: float, kind: PhaseKind) -> PhaseLabel:
    return PhaseLabel(float(f"{percent:g}"), kind)  # without the rounding error of a float32 tag


def _from_percent(text: str) -> PhaseLabel | None:
    rest = _OTHER_PERCENTS.sub(" ", text)
    match = next(filter(None, (label.search(rest) for label in _PERCENT_LABELS)), None)
    if match is None or _MULTI_PHASE_WORDS.search(text):
        return None
    percent = float(match["percent"].replace(",", "."))
    return _create_percent_phase(percent, cast(PhaseKind, match.groupdict().get("direction", "percent").lower()))


def _from_number(text: str) -> PhaseLabel | None:
    match = _NUMBER_LABEL.search(text)
    if match is None or _MULTI_PHASE_WORDS.search(text):
        return None
    return PhaseLabel(int(match[1]))


def _from_temporal_position(header: Dataset) -> PhaseLabel | None:
    enhanced = get_optional(header, "TemporalPositionIndex")
    number = get_optional(header, "TemporalPositionIdentifier", enhanced)
    return None if number is None else PhaseLabel(int(number))


RESPIRATORY_PARSERS: tuple[Callable[[Dataset], PhaseLabel | None], ...] = (
    _from_respiratory_tag,
    _from_respiratory_amplitude,
    lambda header: _from_percent(get_text(header, "SeriesDescription")),
    lambda header: _from_percent(get_text(header, "ImageComments")),
    lambda header: _from_percent(get_text(header, "FrameComments")),
    lambda header: _from_number(get_text(header, "SeriesDescription")),
)
PHASE_PARSERS = (*RESPIRATORY_PARSERS, _from_temporal_position)  # for a series of one volume


def get_description_stem(header: Dataset) -> str:
    """Return the Series Description before its percentage, which is equal for the phases of one scan."""
    return re.sub(r"[\W\d_]", "", _BREATH_WORDS.sub("", get_text(header, "SeriesDescription").partition("%")[0]))


def normalize_cycle_labels(phases: list[PhaseLabel]) -> list[PhaseLabel]:
    """Drop "in" and "ex" if only some labels have them: the percentages are then times, not amplitudes."""
    has_time = any(phase.kind == "percent" for phase in phases)
    return [PhaseLabel(phase.number, "percent") for phase in phases] if has_time else phases
