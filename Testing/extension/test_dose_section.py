import numpy as np
import pytest
import SimpleITK as sitk

from extension import nodes
from support import get_array, make_image_like, save_screenshot, wait_for_job


@pytest.fixture
def panel(open_panel):
    return open_panel("PFOFRegistration")


def test_courses_are_added_and_weighted_from_the_panel(panel, thorax, breath):
    organs, right = thorax.organs(), thorax.grid.get_points()[..., 0] < 0
    lungs = np.isin(get_array(organs), range(1, 6))
    labels = make_image_like(organs, (lungs + 2 * (get_array(organs) == 6)).astype(np.uint8))
    courses = [
        nodes.add_volume(make_image_like(organs, (gray * right).astype(np.float32)), f"{gray} Gy") for gray in (60, 20)
    ]
    # The SPECT lies 40 mm to the left of the CT, and its right lung has three times the uptake.
    spect = make_image_like(organs, (1 + 2 * right).astype(np.float32))
    spect.SetOrigin(np.add(spect.GetOrigin(), (40, 0, 0)).tolist())
    panel.choices.store(
        courses=courses,
        dosedStructures=nodes.add_segmentation(labels, "contours", ["Lungs", "GTV"]),
        ct=nodes.add_volume(breath.fixed, "CT"),
        quantity="EQD2",
        fractions="30 2",
        alphaBeta="GTV = 10, other=2,0",
        errorBoundMm="1,5 0",
        function=nodes.add_volume(spect, "SPECT"),
        functionTransform=nodes.add_transform(sitk.TranslationTransform(3, (-40, 0, 0))),
    )
    assert panel.dose.coursesLabel.text.splitlines() == [
        f"{courses[0].GetName()}: 30 fractions",
        f"{courses[1].GetName()}: 2 fractions",
    ]
    nodes.apply_task(panel, "dose")
    wait_for_job(panel)
    statistics, right_fraction = panel.imported.result, right[lungs].mean()
    assert statistics["GTV"].mean_gy == pytest.approx(60 + 20 * 20 / 12)
    assert statistics["Lungs - GTV"].max_gy == pytest.approx(120)
    assert statistics["Lungs - GTV"]["fV20"] == pytest.approx(300 * right_fraction / (1 + 2 * right_fraction), abs=0.5)
    assert panel.imported.chart.GetNumberOfPlotSeriesNodes() == 5
    assert {"dose_ranges", "total_dose"} < set(panel.imported.nodes)
    save_screenshot(panel, "dose")


def test_a_missing_dose_or_invalid_text_is_reported_in_the_status(panel):
    messages = []
    panel.showStatus = lambda text, *_: messages.append(text)
    nodes.apply_task(panel, "dose")
    wait_for_job(panel)
    assert "There is no dose" in messages[-1]
    panel.choices.store(alphaBeta="Cord 2")
    nodes.apply_task(panel, "dose")
    assert "KEY=VALUE" in messages[-1]
    panel.choices.store(alphaBeta="", fractions="thirty")
    nodes.apply_task(panel, "dose")
    assert "write numbers only" in messages[-1]


def test_the_status_names_the_rows_of_the_options_that_an_error_or_a_finding_carries(panel):
    panel.showStatus("Give dose_unit (--dose-unit).", "failed")
    assert panel.controls.status.text == "Give dose_unit (--dose-unit)."
    image = sitk.Image((8, 8, 8), sitk.sitkFloat32) + 200
    structures = nodes.add_segmentation(image > 0, "contours", ["GTV"])
    panel.choices.store(courses=[nodes.add_volume(image, "course")], dosedStructures=structures)
    nodes.apply_task(panel, "dose")
    wait_for_job(panel)
    assert panel.controls.status.text.endswith(" In this panel: Unit, under Dose properties.")
    panel.choices.store(courses=[nodes.add_volume(image / 10, "course in Gy")])
    nodes.apply_task(panel, "dose")
    wait_for_job(panel)
    assert panel.controls.status.text.endswith(" panel: Unit, under Dose properties; Lungs, under What to compute.")
