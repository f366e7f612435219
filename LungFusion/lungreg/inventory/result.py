"""The result of `build_inventory`."""

from dataclasses import dataclass

from lungreg.core.table import Field, Table
from lungreg.tasks.outputs import Output
from lungreg.tasks.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class Inventory(Result):
    """What a DICOM export holds. Patients are P001, P002 and so on, and their series P001-1, P001-2."""

    patients: Table
    series: Table  # a 4D scan is one row, as is each plan, dose and structure set
    cases: Table  # the list for `run_batch`
    names: Table  # each spelling of a structure with its standard name: a name table to edit

    def summary(self) -> Table:
        """The verdict, and the numbers of patients, series and cases."""
        counts = {
            "patient": ("Patients", self.patients),
            "series": ("Series", self.series),
            "case": ("Cases", self.cases),
        }
        measures = [(Field(f"{key}_count", name), len(table.rows)) for key, (name, table) in counts.items()]
        return Table.from_measures(measures, self.quality)

    @property
    def headline_keys(self) -> tuple[str, ...]:
        return "patient_count", "series_count", "case_count"

    def describe_cases(self) -> Table:
        """Each case with its task and the series that it uses."""
        return Table.from_fields(self.cases.fields[:3], (row[:3] for row in self.cases.rows))

    def format_text(self) -> str:
        return "\n\n".join(map(str, (self.quality, self.patients, self.describe_cases())))

    def _build_outputs(self) -> dict[str, Output]:
        return {"patients": self.patients, "series": self.series, "cases": self.cases, "names": self.names}
