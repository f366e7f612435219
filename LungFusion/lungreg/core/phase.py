"""One volume of a 4D series, and the labels by which phases are identified."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import SimpleITK as sitk

from .errors import InputError, require_range
from .provenance import UNKNOWN, Provenance, get_provenance
from .validation import ImageLike

_NUMBERED_LABEL = re.compile(r"(?:phase)?(?P<number>\d+(?:\.\d+)?)(?P<unit>%(?:in|ex)?)?")
_MIN_PERCENT_STEP = 5  # scanners sort a breathing cycle into at most 20 phases
_MAX_LABEL_DIGITS = 3  # a longer number may be a date or a patient ID


@dataclass(frozen=True, eq=False, repr=False)
class Phase:
    """One volume of a 4D series, with its position in the breathing cycle.

    `track` takes a list of these, and `read_phases(...).items` holds them.

    Parameters
    ----------
    source
        A 3D image, or a function without arguments that reads one.
    label
        Identifies the phase in tables and as `reference`, such as "40%", "25% ex" or "phase 3".
        By default it is the percentage, else the index in the series.
    percent
        Of the cycle's duration from end-inhale; or of the amplitude, if the label ends in "% in"
        or "% ex". By default the label's percentage.
    path
        Of the file or DICOM series that `source` reads, if any.
    provenance
        The DICOM identifiers. By default those of the image.

    Examples
    --------
    >>> phase = lungreg.Phase(lambda: lungreg.read_image("exhale.nrrd"), percent=50)
    >>> phase.label, phase.read_image().GetDimension()
    ('50%', 3)
    """

    source: ImageLike | Callable[[], ImageLike]
    label: str = ""
    percent: float | None = None
    path: str = field(default="", kw_only=True)
    provenance: Provenance = field(default=UNKNOWN, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.source, str | os.PathLike):
            raise InputError(
                f"The source of a Phase is the path {self.source}; give an image, such as lungreg.read_image(path)."
            )
        number, unit = parse_label(self.label)
        if self.percent is not None:
            require_range("The percent of a phase", self.percent, 0, 100)
            object.__setattr__(self, "label", self.label or f"{self.percent:g}%")
        elif unit and number is not None and number <= 100:
            object.__setattr__(self, "percent", number)
        if self.provenance == UNKNOWN:
            object.__setattr__(self, "provenance", get_provenance(self.source))

    @property
    def paths(self) -> list[str]:
        """The input paths that a task records and never overwrites."""
        return [self.path] if self.path else []

    @property
    def frame_of_reference(self) -> str:
        """The DICOM Frame of Reference UID; empty if it is unknown."""
        return self.provenance.frame

    @property
    def is_amplitude_binned(self) -> bool:
        """Whether `percent` is of the amplitude, not of the cycle's duration."""
        return parse_label(self.label)[1] in ("%in", "%ex")

    def read_image(self) -> sitk.Image:
        """The 3D image. A function in `source` is called each time."""
        image = self.read_volume()
        return image if isinstance(image, sitk.Image) else image.to_image()

    def read_volume(self) -> ImageLike:
        """`read_image` without the copy that a conversion to SimpleITK makes."""
        return self.source() if callable(self.source) else self.source

    def __repr__(self) -> str:
        return f"<Phase: {self.label}>"


def format_phase_label(number: int | str) -> str:
    """The label of a phase that has an index or another number, and no percentage."""
    return f"phase {number}"


def normalize_label(label: object) -> str:
    """Without case, separators, leading zeros and a fraction of 0: "Phase_05" gives "phase5"."""
    text = re.sub(r"[\s_]", "", str(label).lower())
    return re.sub(r"\d+(?:\.\d+)?", lambda match: f"{float(match[0]):.12g}", text)


def parse_label(label: str) -> tuple[float | None, str]:
    """The number, if any, and its unit: "", "%", "%in" or "%ex"."""
    match = _NUMBERED_LABEL.fullmatch(normalize_label(label))
    return (float(match["number"]), match["unit"] or "") if match else (None, "")


def create_labels(names: Sequence[str]) -> list[str]:
    """Labels from the one short number in which file or node names differ, else from the index.

    No other text of a name is copied, since it may identify the patient.
    """
    pattern = r"(?i)(\d+(?:\.\d+(?=\s*%))?)(\s*%)?(?:(?<=%)[\s_]*(in|ex)(?:hal|s?p|(?![a-z])))?"
    matches = [re.findall(pattern, name) for name in names]
    columns = list(zip(*matches, strict=True)) if len(set(map(len, matches))) == 1 else []
    varying = [column for column in columns if len(set(column)) > 1]
    # A series number may vary beside the percentage, as in "5: Gated, 40.0%".
    percentages = [column for column in varying if all(unit for _, unit, _ in column)]
    labels: list[str] = []
    if percentages:
        column = percentages[-1]
        has_direction = all(direction for *_, direction in column)
        labels = [f"{float(n):g}%" + f" {direction.lower()}" * has_direction for n, _, direction in column]
    elif len(varying) == 1:
        labels = [format_phase_label(n) for n, *_ in varying[0] if len(n) <= _MAX_LABEL_DIGITS]
    if len(set(map(normalize_label, labels))) == len(names):
        return labels
    return list(map(format_phase_label, range(len(names))))


def infer_percents(labels: Sequence[str]) -> list[float] | None:
    """The numbers of labels such as "phase 40", if they are spaced too widely to be a count."""
    parsed = [parse_label(label)[0] for label in labels]
    numbers = [number for number in parsed if number is not None and number <= 100]
    if len(numbers) < max(len(labels), 2):
        return None
    ordered = sorted(numbers)
    min_step = min(high - low for low, high in pairwise(ordered))
    # "phase 0" and "phase 5" are the extremes of ten counted phases.
    is_counted_pair = len(numbers) == 2 and any(number % 10 for number in numbers)
    return None if min_step < _MIN_PERCENT_STEP or is_counted_pair else numbers
