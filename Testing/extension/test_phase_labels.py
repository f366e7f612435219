"""Labels and percentages of phases, from the scene to the core."""

import pytest

import lungreg
from extension import nodes
from lungreg.core.quality import Quality, create_warning
from lungreg.core.table import Field, Table
from support import wait_for_job


@pytest.fixture(scope="module")
def chest():
    return lungreg.Thorax(spacing_mm=5)


@pytest.mark.parametrize(
    ("unit", "index_values", "item_names"),
    [("%", ("0", "10"), ("ct", "ct")), ("s", ("0", "1"), ("4: Gated, 0.0%", "5: Gated, 10.0%"))],
)
def test_a_sequences_percentages_reach_the_core(application, scene, chest, unit, index_values, item_names):
    logic = application.load_module("PFOFRegistration").PFOFRegistrationLogic()
    sequence = scene.AddNewNodeByClass("vtkMRMLSequenceNode", "4D")
    sequence.SetIndexUnit(unit)
    for value, name, depth in zip(index_values, item_names, (0, 0.1), strict=True):
        sequence.SetDataNodeAtValue(nodes.add_volume(chest.ct(depth), name), value)
    result = logic.track(sequence, reference="10%", show=False).result
    assert (result.names, result.reference) == (("0%", "10%"), 1)
    assert "no phase near 50%" in result.quality.reasons[0]


def test_only_whole_labels_are_replaced_by_scene_names(application):
    from LungFusionLib.scene.results import replaceLabels

    names = {"phase 1": "exhale", "Point 1": "carina"}
    warning = create_warning("gap", "{phases} follow phase 1.", phases=("phase 1", "phase 10"))
    (finding,) = replaceLabels(Quality.from_findings([warning]).with_context("phase 1"), names).findings
    assert (finding.code, finding.message) == ("gap", "Exhale: exhale, phase 10 follow phase 1.")
    summary = Table.from_measures([(Field("range", "Point 1", "mm"), "phase 1"), (Field("gtv", "Point 1 GTV"), 2)])
    assert replaceLabels(summary, names).rows == (("carina (mm)", "exhale"), ("Point 1 GTV", 2))
    assert replaceLabels(summary, names).select_rows("range").rows == (("carina (mm)", "exhale"),)


def test_the_panel_names_the_reference_phase_and_sends_none_by_default(open_panel, chest):
    import qt

    panel = open_panel("PFOFRegistration")
    widgets = panel.choices.widgets
    for number, depth in ((1, 0), (2, 1)):
        volume = nodes.add_volume(chest.ct(depth), f"phase_{number}")
        widgets["phases"].setCheckState(volume, qt.Qt.Checked)
    widgets["points"].setCurrentNode(nodes.add_points(chest.landmarks(count=20), "points"))
    nodes.apply_task(panel, "track")
    wait_for_job(panel)
    assert "give that phase as reference" in panel.statusLabel.text
    widgets["reference"].value = 1
    assert widgets["reference"].suffix == ": phase_2"
    nodes.apply_task(panel, "track")
    wait_for_job(panel)
    assert nodes.get_cells(panel.resultTable)[1][:2] == ["phase_2", "reference"]
