"""Behaviour that all panels share, including that which Slicer's widgets make necessary."""

import re
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest
import slicer

import lungreg
from extension import nodes
from standin.application import MODULES


@pytest.mark.parametrize("key", ["fixed", "outputVolume"])
def test_deleting_a_selected_node_does_not_select_its_neighbour(open_panel, scene, key):
    panel = open_panel("PFOFRegistration")
    selected, _other = (scene.AddNewNodeByClass("vtkMRMLScalarVolumeNode") for _ in range(2))
    panel.choices.widgets[key].setCurrentNode(selected)
    scene.RemoveNode(selected)
    assert panel.choices[key] is None


def test_only_models_are_offered_among_the_text_nodes(open_panel, scene):
    panel = open_panel("SDMTraining")
    panel.choices.widgets["model"].setCurrentNode(scene.AddNewNodeByClass("vtkMRMLTextNode"))
    assert panel.choices["model"] is None


@pytest.mark.parametrize("module", MODULES)
def test_a_panel_fits_its_width_has_tooltips_and_keeps_its_buttons_visible(open_panel, scene, module):
    long = scene.AddNewNodeByClass("vtkMRMLSegmentationNode", "A long name " * 12)
    panel = open_panel(module)
    for selector in panel.choices.selectors:
        selector.setCurrentNode(long)
    panel.showStatus("A long verdict. " * 100, "check")
    panel.parent.resize(350, 400)
    slicer.app.processEvents()
    assert (panel.parent.width, panel.parent.height) == (350, 400)
    for task in panel.taskTitles or [""]:
        panel.choices.store(task=task)
        slicer.app.processEvents()
        assert panel.controls.content.width <= 350, task
    for widget in (panel.applyButton, panel.exampleButton, panel.statusLabel):
        assert not widget.visibleRegion().isEmpty()
        assert not panel.controls.content.isAncestorOf(widget)
    assert [key for key, widget in panel.choices.widgets.items() if not widget.toolTip] == []


def test_help_links_to_the_guide_and_the_examples_are_sample_data(application, open_panel):
    open_panel(MODULES[0])
    for name in MODULES:
        module, parent = application.load_module(name), SimpleNamespace()
        parent.path = module.__file__
        getattr(module, name)(parent)
        address = urlparse(re.search(r'href="(.*?)"', parent.helpText)[1])
        page = Path(url2pathname(address.path))
        assert "<h1" in page.read_text("utf-8")
    text = page.with_name("slicer.html").read_text("utf-8")
    assert Path(url2pathname(urlparse(re.search(r'<img src="(.*?)"', text)[1]).path)).is_file()
    assert 'href="results.html"' in text
    assert len(application.samples) == 5


def test_ticked_segments_and_lobes_belong_to_their_node(open_panel, scene):
    first, second = (scene.AddNewNodeByClass("vtkMRMLSegmentationNode") for _ in range(2))
    for node in (first, second):
        for number in range(1, 6):
            node.GetSegmentation().AddEmptySegment(f"Segment_{number}")
    panel, key = open_panel("ShapeSimilarity"), first.GetSegmentation().GetNthSegmentID(3)
    panel.choices.widgets["targetNode"].setCurrentNode(first)
    panel.choices.widgets["targetSegment"].setSelectedSegmentIDs([key])
    assert panel.choices["target"] == (first, key)
    assert second.GetSegmentation().GetSegment(key)
    panel.choices.widgets["targetNode"].setCurrentNode(second)
    assert panel.choices["target"] is second

    panel = open_panel("LungFusion")
    panel.choices.widgets["lobes"].setCurrentNode(first)
    panel.choices.widgets["LUL"].currentIndex = 3
    panel.choices.widgets["lobes"].setCurrentNode(second)
    assert panel.lobeNames.getLobeNames() is None


def test_labels_1_to_5_are_lobes_in_a_segmentation_too(open_panel, people):
    from LungFusionLib.scene.shapes import readStructures
    from lungreg.segmentation.lobes import find_lobes

    names = [f"Segment_{label}" for label in range(1, 6)]
    panel, node = open_panel("LungFusion"), nodes.add_segmentation(people[0], "lobes", names)
    panel.choices.widgets["lobes"].setCurrentNode(node)
    assert panel.choices.widgets["RML"].currentText == "Automatic: Segment_4"
    assert [lobe.name for lobe in find_lobes(readStructures(node, "")).values()] == names


def test_modality_rows_are_shown_for_register_only(open_panel):
    panel = open_panel("PFOFRegistration")
    for task in ("track", "register"):
        panel.choices.store(task=task)
        assert panel.choices.widgets["method"].visible
        assert [panel.choices.widgets[key].visible for key in ("modality", "variability")] == [task == "register"] * 2


def test_a_table_is_locked_and_rounded(scene):
    from LungFusionLib.scene.outputs import writeTable
    from lungreg.core.table import Field, Table

    rows = (1 / 3, 2125823.4, float("nan")), (2.0, 5.0e3, 1.23456)
    table = writeTable(Table.from_fields([Field(key, key) for key in "abc"], rows), "table")
    assert table.GetLocked()
    assert nodes.get_cells(table) == [["0.333", "2125823", "not measured"], ["2", "5000", "1.23"]]


@pytest.mark.parametrize("action", ["adds a node", "closes the scene"])
def test_user_actions_during_a_job_step_are_not_undone(scene, monkeypatch, action):
    from LungFusionLib import jobs
    from LungFusionLib.scene.outputs import createNode, undoOnError

    def simulate_user():
        if action == "closes the scene":
            scene.Clear()
        elif not scene.GetFirstNodeByName("mine"):
            scene.AddNewNodeByClass("vtkMRMLTableNode", "mine")

    def run_steps():
        with undoOnError():
            createNode("vtkMRMLTableNode", "ours")
            raise lungreg.InputError("It fails.")
        yield

    monkeypatch.setattr(jobs, "_EVENT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(slicer.app, "processEvents", simulate_user)
    with pytest.raises(lungreg.InputError if action == "adds a node" else lungreg.Cancelled):
        jobs.Job(run_steps()).advance()
    remaining_names = [node.GetName() for node in slicer.util.getNodesByClass("vtkMRMLTableNode")]
    assert remaining_names == ["mine"] * (action == "adds a node")
