"""A dose without a unit is read as Gy only where cGy makes no sense, and every task says so."""

import numpy as np
import pytest

import lungreg
from lungreg.core.dose_metadata import DoseMetadata, parse_dose_name
from support import get_array, make_image_like

TASKS = {
    "dose": lambda ct, dose, **options: lungreg.dose_statistics(dose, {"Lungs": ct < -500}, **options),
    "register": lambda ct, dose, **options: lungreg.register(ct, ct, method="rigid", dose=dose, **options),
    "track": lambda ct, dose, **options: lungreg.track([ct, ct], method="of", dose=dose, **options),
}


@pytest.fixture(scope="module")
def images():
    ct = lungreg.Thorax(spacing_mm=8).ct(0)
    return ct, make_image_like(ct, np.full(get_array(ct).shape, 50, np.float32))


@pytest.mark.parametrize("task", TASKS)
def test_an_assumed_unit_is_noted_and_a_stated_one_is_not(images, task):
    (finding,) = (each for each in TASKS[task](*images).quality.findings if each.code == "dose_unit_assumed")
    assert (finding.severity, finding.values["options"]) == ("note", ("dose_unit",))
    for unit in ("Gy", "cGy"):
        assert "dose_unit_assumed" not in TASKS[task](*images, dose_unit=unit).quality.codes


def test_the_assumption_survives_a_saved_registration(images, tmp_path):
    TASKS["register"](*images).save(tmp_path / "out")
    statistics = TASKS["dose"](images[0], tmp_path / "out/dose.nrrd")
    assert "dose_unit_assumed" in statistics.quality.codes
    assert ("The dose", "Unit", "Gy", "data") in statistics.facts.rows


@pytest.mark.parametrize(("dose_unit", "source"), [(None, "data"), ("Gy", "computed")])
def test_a_sum_keeps_the_assumption_of_its_courses(images, dose_unit, source):
    ct, dose = images
    total = TASKS["dose"](ct, [dose, dose], dose_unit=dose_unit).total
    assert ("The dose", "Unit", "Gy", source) in TASKS["dose"](ct, total).facts.rows


@pytest.mark.parametrize(
    ("dose_count", "options"),
    [
        (4, {}),
        (3, {"dose_scope": "beam"}),
        (1, {"dose_scope": "beam"}),
        (1, {"dose_scope": "session", "fractions": 1}),
        (1, {"prescription_gy": 2}),
    ],
)
def test_a_dose_that_makes_sense_in_centigray_is_refused(images, dose_count, options):
    ct, dose = images
    with pytest.raises(lungreg.InputError, match="Gy or cGy"):
        TASKS["dose"](ct, [dose] * dose_count, **options)
    result = TASKS["dose"](ct, [dose] * dose_count, dose_unit="cGy", **options)
    assert result["Lungs"].mean_gy == pytest.approx(0.5 * dose_count)


@pytest.mark.parametrize(("name", "unit"), [("dose_cGy.nrrd", "cGy"), ("6000cGy.nrrd", None), ("60_cgy.nrrd", None)])
def test_a_file_name_states_the_unit_but_not_as_a_prescription(name, unit):
    assert (parse_dose_name(name) or DoseMetadata()).unit == unit
