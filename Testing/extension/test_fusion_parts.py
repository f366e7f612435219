"""The fusion panel's given lobes, SPECT corrections and postoperative prediction."""

import pytest

from extension import nodes

# As TotalSegmentator names its segments in Slicer.
NAMES = [
    f"{level} lobe of {side} lung"
    for side, levels in (("left", "superior inferior"), ("right", "superior middle inferior"))
    for level in levels.split()
]


@pytest.fixture
def panel(open_panel, study):
    panel = open_panel("LungFusion")
    panel.choices.widgets["ct"].setCurrentNode(nodes.add_volume(study.ct, "ct"))
    return panel


def test_totalsegmentators_lobes_are_recognized(panel, study):
    panel.choices.widgets["lobes"].setCurrentNode(nodes.add_segmentation(study.lobes, "lobes", NAMES))
    assert panel.choices.widgets["RML"].currentText == "Automatic: middle lobe of right lung"


def test_another_ct_deselects_what_belongs_to_the_first(panel, study):
    lobes = nodes.add_segmentation(study.lobes, "lobes", NAMES)
    points = nodes.add_points(study.ct_points[:2], "points")
    panel.choices.store(lobes=lobes, regionsNode=lobes, leftOblique=points, RML="(absent)", obstructed="RML")
    panel.choices.widgets["ct"].setCurrentNode(nodes.add_volume(study.ct, "other"))
    assert not any(panel.choices.getValues("lobes", "regions", "leftOblique", "RML", "obstructed").values())


def test_corrections_are_automatic_by_default(panel):
    corrections = panel.corrections
    assert corrections.getOptions() == {"attenuationCorrected": None, "leftover": None}
    panel.choices.widgets["spectAttenuation"].currentIndex = 2
    panel.choices.widgets["ventilationLeft"].value = 0
    assert corrections.getOptions() == {"attenuationCorrected": False, "leftover": 0}


def test_a_whole_lung_can_be_removed(panel, fused):
    panel.choices.widgets["removeLeftLung"].click()
    panel.choices.widgets["DLCOPercent"].value = 76
    panel.surgery.update(fused.table)
    expected = 0.76 * fused.table.lungs["Right lung"].perfusion_percent
    assert f"ppoDLCO (% of predicted): {expected:.1f} from perfusion (" in panel.surgery.label.text
    assert panel.surgery.label.text.endswith("40.0 by segments")
