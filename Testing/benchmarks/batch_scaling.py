"""How the time of a batch and of an inventory grows with the number of cases, on small generated inputs."""

import itertools
import tempfile
import time
from pathlib import Path

from pydicom.uid import generate_uid

import lungreg
from dicom_samples import make_square_contours, write_structure_set
from dose_samples import write_plan_dose

from .harness import print_table

CASE_COUNTS = 20, 200


def measure_seconds(case_count, clock=time.perf_counter):
    """Of the inventory, the batch and its resumption, for patients with one dose and one structure each."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for index in range(case_count):
            directory, tags = root / f"export/{index}", {"PatientID": str(index)}
            write_structure_set(directory / "rs.dcm", {f"ROI {index}": make_square_contours(3, (-2, 0, 2))}, **tags)
            write_plan_dose(directory / "rd.dcm", 20, plans=[generate_uid()], **tags)
        stamps = [clock()]
        lungreg.build_inventory(root / "export").save(root / "list")
        stamps.append(clock())
        for _ in ("run", "resumed"):
            assert lungreg.run_batch(root / "list/cases.csv", root / "out").column("Status") == ["done"] * case_count
            stamps.append(clock())
    return [end - start for start, end in itertools.pairwise(stamps)]


def run(data, peers):
    measure_seconds(1)  # loads the libraries and the kernels
    few, many = map(measure_seconds, CASE_COUNTS)
    rows = [(name, a, b, b / a) for name, a, b in zip(("inventory", "batch", "resuming"), few, many, strict=True)]
    print_table("Scaling with the cohort", ["Step", *(f"{count} cases, s" for count in CASE_COUNTS), "Ratio"], rows)
