"""A course of simulated later scans of a real CT, with an analytic dose."""

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from lungreg.core.volume import Volume

pytestmark = pytest.mark.real_data


def read_tumour_points(path):
    mask = Volume.from_image(sitk.ReadImage(path))
    return mask.grid.get_points(mask.array > 0)


def test_a_course_has_the_true_dose_and_names_the_grown_tumour(data):
    directory, names = data / "ct" / "changed", ("cone_beam_set_up", "cone_beam", "tumour_grown")
    centre = read_tumour_points(directory / "plan_tumour.nrrd").mean(axis=0)

    def compute_dose_gy(points):
        return 60 / (1 + np.exp((np.linalg.norm(points - centre, axis=-1) - 30) / 5))

    grid = Volume.from_image(sitk.ReadImage(directory / "plan.nrrd")).grid.with_spacing(2.5)
    course = lungreg.accumulate_dose(
        directory / "plan.nrrd",
        [directory / f"{name}.nrrd" for name in names],
        dose=Volume(compute_dose_gy(grid.get_points()).astype(np.float32), grid).to_image(),
        structures={"GTV": directory / "plan_tumour.nrrd"},
        fractions=3,
        alignment="stored",
    )
    tumours = [read_tumour_points(directory / f"{name}_tumour.nrrd") for name in names]
    # The grown tumour's scan has the breath of the cone-beam one, which takes the planned tissue to the same position.
    expected = [compute_dose_gy(tumours[index]).mean() for index in (0, 1, 1)]
    low, high = course.statistics["GTV"].range("Mean")
    assert low < np.mean(expected) < high
    assert [scan.trends["GTV"].mean_gy for scan in course.scans[:2]] == pytest.approx(expected[:2], abs=0.5)
    assert [scan.quality.verdict for scan in course.scans] == ["good", "good", "check"]
    assert course.first_changed_fraction == 3
    assert [scan.trends["GTV"].volume_ml for scan in course.scans] == pytest.approx(
        [len(t) * 0.008 for t in tumours], rel=0.1
    )
