"""Scenes that earlier releases saved."""

import numpy as np
import pytest
import slicer

from extension import nodes
from lungreg.core.table import Field, Table


@pytest.mark.real_data
def test_a_scene_with_a_model_opens_whole(open_panel, scene, data):
    panel = open_panel("SDMTraining")
    assert scene.ReadFromMRB(str(data.parent / "released" / "model_scene.mrb"), True)
    assert len(panel.choices["subjects"]) == 8
    panel.viewer.sliders[0].value = 2.0
    (surface,) = nodes.get_visible_nodes("Model")
    expected = panel.logic.model(panel.choices["model"]).surface([2]).points
    np.testing.assert_allclose(slicer.util.arrayFromModelPoints(surface) * nodes.RAS, expected, atol=1e-3)
    nodes.show_output(panel, "Overview")
    assert dict(nodes.get_cells(nodes.get_displayed_table()))["Subjects used"] == "8"


def test_a_fusion_keeps_its_layers_and_says_that_it_has_no_verdict(open_panel, study, fused, tmp_path):
    from LungFusionLib.scene.outputs import writeTable

    panel, table = (open_panel("LungFusion"), writeTable(fused.table.to_table(), "A to B lobar function"))
    table.SetAttribute("LungFusion.LobarTable", fused.table.to_json())
    for role, image in (("ct", study.ct), ("perfusion", study.perfusion)):
        table.SetNodeReferenceID(f"LungFusion.{role}", nodes.add_volume(image, role).GetID())
    nodes.add_segmentation(study.lobes, "A to B lobes")
    panel.choices.store(resultTable=table, removeRul=True, FEV1=2.5)
    nodes.save_and_reload(tmp_path)
    assert "without a verdict" in panel.statusLabel.text
    assert panel.surgery.table is not None
    nodes.show_output(panel, "Perfusion")
    assert nodes.get_layer("Red").GetDisplayNode().GetColorNode().GetName() == "Inferno"
    assert [node.GetName() for node in nodes.get_visible_nodes("Segmentation")] == ["A to B lobes"]


def test_a_registrations_verdict_is_read_from_its_table(open_panel, tmp_path):
    from LungFusionLib.scene.outputs import writeTable

    rows = ("Verdict", "failed"), ("Reason", "It folds."), ("Method", "pfof")
    table = Table.from_fields([Field("measure", "Measure"), Field("value", "Value")], rows)
    panel = open_panel("PFOFRegistration")
    panel.choices.store(resultTable=writeTable(table, "old"))
    nodes.save_and_reload(tmp_path)
    assert panel.statusLabel.text == "Failed. It folds."


def test_a_report_without_parts_gets_the_panels_prediction(open_panel, fused):
    from LungFusionLib.runs import Run
    from LungFusionLib.scene.outputs import writeTable
    from lungreg.fusion.report import PREDICTION_PART, render_prediction_part
    from lungreg.report.page import Page

    def render_report(lobe):
        page = Page.from_json(fused.page_json)
        page.replace_part(PREDICTION_PART, render_prediction_part(fused.table.build_surgery_table([lobe], fev1=2.5)))
        return page.html()

    panel, run = open_panel("LungFusion"), Run(writeTable(fused.table.to_table(), "table"))
    run.setText("LobarTable", fused.table.to_json())
    run.storeDocument("report", "report", render_report("LLL"))
    panel.choices.store(resultTable=run.table, removeRul=True, FEV1=2.5)
    assert panel.renderReport() == render_report("RUL")
