"""Runs inside Slicer: simulated user actions, and checks of what is on the screen."""

import json
import os
import sys
import tempfile
import time
import traceback
import unittest
from pathlib import Path

import numpy as np
import qt
import slicer
import vtk
from vtk.util.numpy_support import vtk_to_numpy

CONFIG = json.loads(os.environ["LUNGFUSION_TESTS"])
WINDOW = (1680, 1000)


def process_events(seconds=0.3, until=lambda: False):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not until():
        slicer.app.processEvents()
        time.sleep(0.01)


def is_fully_visible(widget):
    seen = widget.visibleRegion().boundingRect()
    return widget.visible and (seen.width(), seen.height()) == (widget.width, widget.height)


def _capture_pixels(view):
    view.forceRender()
    grabber = vtk.vtkWindowToImageFilter()
    grabber.SetInput(view.renderWindow())
    grabber.Update()
    image = grabber.GetOutput()
    values = vtk_to_numpy(image.GetPointData().GetScalars())
    return values.reshape(*image.GetDimensions()[1::-1], -1)[::-1, :, :3].astype(int)


def capture_slice(name):
    widget = slicer.app.layoutManager().sliceWidget(name)
    assert widget.visible, name
    return _capture_pixels(widget.sliceView())


def measure_3d_coverage(node):
    """Of the 3D view's pixels, the fraction that changes when the node is hidden."""
    widget = slicer.app.layoutManager().threeDWidget(0)
    assert widget.visible
    before = _capture_pixels(widget.threeDView())
    node.SetDisplayVisibility(False)
    after = _capture_pixels(widget.threeDView())
    node.SetDisplayVisibility(True)
    return (np.abs(before - after).max(axis=2) > 12).mean()


def is_plot_drawn():
    widget = slicer.app.layoutManager().plotWidget(0)
    image = widget.plotView().grab().toImage()
    across = {image.pixel(x, image.height() // 2) for x in range(image.width())}
    return widget.visible and widget.mrmlPlotViewNode().GetPlotChartNode() and len(across) > 3


def get_table_view():
    widget = slicer.app.layoutManager().tableWidget(0)
    assert widget.visible
    return widget.tableView()


def get_layer(view, which="Foreground"):
    layers = slicer.app.layoutManager().sliceWidget(view).mrmlSliceCompositeNode()
    return slicer.mrmlScene.GetNodeByID(getattr(layers, f"Get{which}VolumeID")() or "")


def get_visible_nodes(kind):
    nodes = slicer.util.getNodesByClass(kind)
    return {n for n in nodes if n.GetDisplayVisibility() and not n.GetHideFromEditors()}


def get_parent_item(node):
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    return hierarchy.GetItemParent(hierarchy.GetItemByDataNode(node))


class User(unittest.TestCase):
    def setUp(self):
        slicer.mrmlScene.Clear()
        self.directory = Path(tempfile.mkdtemp(dir=CONFIG["scratch"]))
        self.raised = []  # PythonQt only prints what a slot raises
        self.addCleanup(setattr, sys, "excepthook", sys.excepthook)
        sys.excepthook = lambda *error: self.raised.append("".join(traceback.format_exception(*error)))

    def tearDown(self):
        assert not self.raised, "\n".join(self.raised)

    def open(self, module):
        slicer.util.selectModule(module)
        process_events()
        self.panel = slicer.util.getModuleWidget(module)
        return self.panel

    def choose(self, **nodes):
        for key, node in nodes.items():
            self.panel.choices.widgets[key].setCurrentNode(node)

    def check_nodes(self, key, *nodes):
        for node in nodes:
            self.panel.choices.widgets[key].setCheckState(node, qt.Qt.Checked)

    def enable_dicom_output(self):
        self.panel.choices.widgets["filesFolder"].currentPath = str(self.directory)
        self.panel.choices.widgets["dicom"].checked = True

    def load_dicom(self, directory):
        """Import, examine and load, as the DICOM module's buttons do."""
        from DICOMLib import DICOMUtils

        database = DICOMUtils.TemporaryDICOMDatabase(str(self.directory / "database"))
        DICOMUtils.importDicom(str(directory), self.enterContext(database))
        dicom_database = slicer.dicomDatabase
        studies = [
            study for patient in dicom_database.patients() for study in dicom_database.studiesForPatient(patient)
        ]
        node_ids = [i for s in studies for i in DICOMUtils.loadSeriesByUID([*dicom_database.seriesForStudy(s)])]
        return [slicer.util.getNode(identifier) for identifier in node_ids]

    def run_task(self, task):
        self.panel.choices.widgets["task"].currentIndex = list(self.panel.taskTitles).index(task)
        self.press(self.panel.applyButton)

    def show(self, title):
        box = self.panel.resultView.outputBox
        index = box.findText(title)
        assert index >= 0, title
        box.currentIndex = index
        box.activated(index)
        process_events()

    def press(self, button):
        """And wait, with progress and Cancel in sight."""
        assert button.enabled
        button.click()
        process_events(0.1)
        if self.panel.job is not None:
            assert is_fully_visible(self.panel.cancelButton)
            assert is_fully_visible(self.panel.progressBar)
        self.wait()

    def wait(self):
        process_events(1800, lambda: self.panel.job is None)
        process_events()
        assert is_fully_visible(self.panel.applyButton)
        assert is_fully_visible(self.panel.exampleButton)

    def assert_verdict(self, *words):
        assert self.panel.statusLabel.text.startswith(words), self.panel.statusLabel.text
        assert not self.panel.statusLabel.visibleRegion().isEmpty()

    def reload_from_files(self, nodes):
        """Through files, and into an empty scene as Add Data puts them there."""
        kinds = {"Segmentation": ".seg.nrrd", "Markups": ".mrk.json", "Volume": ".nrrd"}
        files = {}
        for key, node in nodes.items():
            kind = next(kind for kind in kinds if kind in node.GetClassName())
            name = f"Simulated {key}, 2024-03-18, thorax B70f, follow-up after therapy{kinds[kind]}"
            files[key] = getattr(slicer.util, f"load{kind}"), str(self.directory / name)
            assert slicer.util.saveNode(node, files[key][1])
        slicer.mrmlScene.Clear()
        return {key: load(file) for key, (load, file) in files.items()}

    def save_and_reopen(self):
        path = str(self.directory / "scene.mrb")
        assert slicer.util.saveScene(path)
        slicer.mrmlScene.Clear()
        assert self.panel.statusLabel.text == ""
        slicer.util.loadScene(path)
        process_events()

    def save_screenshot(self, name):
        slicer.util.forceRenderAllViews()
        process_events()
        assert slicer.util.mainWindow().grab().save(f"{CONFIG['pictures']}/{name}.png")


def main():
    try:
        slicer.util.mainWindow().showNormal()
        slicer.util.mainWindow().resize(*WINDOW)
        loader = unittest.TestLoader()
        loader.testNamePatterns = [f"*{word}*" for word in CONFIG.get("words", [""])]
        with open(Path(CONFIG["scratch"], "log"), "w", encoding="utf-8", buffering=1) as log:
            print(slicer.app.applicationName, slicer.app.applicationVersion, sys.platform, file=log)
            result = unittest.TextTestRunner(log, verbosity=2).run(loader.loadTestsFromNames(CONFIG["suites"]))
        if result.wasSuccessful() and result.testsRun:
            Path(CONFIG["scratch"], "passed").touch()
    finally:
        slicer.mrmlScene.Clear()
        slicer.util.exit()
