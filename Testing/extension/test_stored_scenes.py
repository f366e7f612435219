"""Scenes of layout 2 open whole: each shows what the release that saved it showed."""

import json
from pathlib import Path

import pytest
import slicer

RELEASED = Path(__file__).parents[1] / "released"
EXPECTED = json.loads((RELEASED / "scenes.json").read_text("utf-8"))


def open_scene(open_panel, task):
    panel = open_panel(EXPECTED[task]["module"])
    assert slicer.mrmlScene.ReadFromMRB(str(RELEASED / f"scene_{task}.mrb"), True)
    return panel


@pytest.mark.parametrize("task", EXPECTED)
def test_a_scene_keeps_its_nodes_verdict_table_figures_and_report(open_panel, task):
    panel, expected = open_scene(open_panel, task), EXPECTED[task]
    from LungFusionLib.runs import Run

    nodes = [[node.GetClassName(), node.GetName()] for node in slicer.mrmlScene.GetNodes()]
    assert [node for node in expected["nodes"] if node not in nodes] == []
    assert panel.statusLabel.text == expected["status"]
    table = panel.resultTable
    columns = range(table.GetNumberOfColumns())
    cells = [[table.GetCellText(row, column) for column in columns] for row in range(table.GetNumberOfRows())]
    assert cells == expected["table"]
    assert Run(table).figures == expected["figures"]
    assert Run(table).report.endswith("</html>")


def test_a_stored_run_goes_out_of_date_with_its_input(open_panel):
    panel = open_scene(open_panel, "register")
    slicer.app.processEvents()
    panel.choices["moving"].SetOrigin(1, 2, 3)
    slicer.app.processEvents()
    assert "exhale has changed" in panel.statusLabel.text


def test_a_stored_fusion_predicts_again_and_renews_its_report(open_panel):
    panel = open_scene(open_panel, "fuse")

    assert str(panel.surgery.table) == EXPECTED["fuse"]["prediction"]
    panel.choices.store(FEV1=5.0)
    assert panel.surgery.table.column("Predicted from perfusion") == pytest.approx([4.1], abs=0.02)
    report = panel.renderReport()
    assert (report.count("Predicted after surgery"), ">5.00<" in report, ">2.50<" in report) == (1, True, False)


def test_a_stored_eqd2_is_not_converted_again(open_panel):
    panel = open_scene(open_panel, "dose")
    total, contours = (slicer.util.getNode(name) for name in ("Dose total dose", "contours"))
    result = panel.logic.dose(total, contours, quantity="EQD2", fractions=5).result
    assert result.quantity == "EQD2"
    assert float(result.total.array.max()) == pytest.approx(130)
