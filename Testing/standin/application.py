"""Builds the scene, the logics and `slicer.app`, and loads modules the way Slicer does."""

import importlib
import os
import sys
import types
from pathlib import Path

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

import slicer
import vtk
from PyQt5 import QtWidgets

from . import pythonqt, viewers, widgets

ROOT = Path(__file__).parents[2]
MODULES = ("LungFusion", "PFOFRegistration", "ShapeSimilarity", "SDMTraining")
SOURCE_DIRECTORIES = [ROOT / name for name in MODULES]
toolbar_browsers = []  # those that the sequence toolbar was asked to show
samples = {}  # what was registered with Sample Data, by name
_LOGICS = {
    "Colors": "vtkSlicerColorLogic",
    "Cameras": "vtkSlicerCamerasModuleLogic",
    "Volumes": "vtkSlicerVolumesLogic",
    "Terminologies": "vtkSlicerTerminologiesModuleLogic",
    "Segmentations": "vtkSlicerSegmentationsModuleLogic",
    "Markups": "vtkSlicerMarkupsLogic",
    "Transforms": "vtkSlicerTransformLogic",
    "Tables": "vtkSlicerTablesLogic",
    "Sequences": "vtkSlicerSequencesLogic",
    "Plots": "vtkSlicerPlotsLogic",
    "Models": "vtkSlicerModelsLogic",
}


class Application:
    applicationName = "Slicer"

    def __init__(self, home, logic):
        self._qt = QtWidgets.QApplication.instance() or QtWidgets.QApplication([])
        self._logic = logic
        self.temporaryPath, self.cachePath = str(home / "temp"), str(home / "cache")
        self.slicerUserSettingsFilePath = str(home / "settings" / "Slicer.ini")
        os.makedirs(self.temporaryPath, exist_ok=True)

    def applicationLogic(self):
        return self._logic

    def layoutManager(self):
        return self._layouts

    def connect(self, signature, slot):
        assert signature == "startupCompleted()"
        slot()

    def topLevelWidgets(self):
        return []

    def testingEnabled(self):
        return True

    def processEvents(self, *flags):
        self._qt.processEvents(*flags)


def _write_colour_files(logic, home):
    """Grey ramps under the names of the files that come with the application."""
    directory = home / "share" / "ColorFiles"
    directory.mkdir(parents=True, exist_ok=True)
    for name in ("Viridis", "Inferno", "DivergingBlueRed"):
        (directory / f"{name}.txt").write_text("".join(f"{i} c{i} {i} {i} {i} 255\n" for i in range(256)))
    logic.SetHomeDirectory(str(home))
    logic.SetShareDirectory("share")


def _list_in_hierarchy(scene):
    """The application gives an item to each new node that is not hidden."""

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def add(_scene, _event, node):
        if node.IsA("vtkMRMLStorableNode") and not (node.GetHideFromEditors() or scene.IsImporting()):
            hierarchy = scene.GetSubjectHierarchyNode()
            hierarchy.CreateItem(hierarchy.GetSceneItemID(), node)

    scene.AddObserver(scene.NodeAddedEvent, add)


def _create_module(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members)
    return module


def _register_sample(*, category, sampleName, uris, fileNames, customDownloader, thumbnailFileName):
    assert len(uris) == len(fileNames)
    assert os.path.isfile(thumbnailFileName)
    samples[sampleName] = customDownloader


def _install_launcher(directory):
    """Like the real one, a launcher that runs Python as its child, and exits with 1 after any failure."""
    directory.mkdir(exist_ok=True)
    launcher = directory / "PythonSlicer"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@" || exit 1\n')
    launcher.chmod(0o755)
    os.environ["PATH"] = f"{directory}{os.pathsep}{os.environ['PATH']}"


def start(home, module_directories=SOURCE_DIRECTORIES):
    scene = slicer.mrmlScene = slicer.vtkMRMLScene()
    logic = slicer.vtkSlicerApplicationLogic()
    logic.SetMRMLScene(scene)
    logic.SetSliceLogics(vtk.vtkCollection())
    logic.SetViewLogics(vtk.vtkCollection())
    slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene, True)
    slicer.app = Application(home, logic)
    slicer.modules = types.SimpleNamespace(sampledata=None)
    _write_colour_files(logic, home)
    _list_in_hierarchy(scene)
    vtk.vtkObject.GlobalWarningDisplayOff()  # the wheel lacks the terminology files
    for name, class_name in _LOGICS.items():
        module_logic = getattr(slicer, class_name)()
        module_logic.SetMRMLApplicationLogic(logic)
        module_logic.SetMRMLScene(scene)
        logic.SetModuleLogic(name, module_logic)
        setattr(slicer.modules, name.lower(), types.SimpleNamespace(logic=lambda kept=module_logic: kept))
    vtk.vtkObject.GlobalWarningDisplayOn()
    slicer.modules.sequences.showSequenceBrowser = toolbar_browsers.append
    slicer.app._layouts = viewers.LayoutManager(scene, logic)
    slicer.i18n = _create_module("slicer.i18n", tr=lambda text: text, translate=lambda _context, text: text)
    sources = types.SimpleNamespace(registerCustomSampleDataSource=_register_sample)
    _create_module("SampleData", SampleDataLogic=sources)
    cache, transfers = slicer.vtkCacheManager(), slicer.vtkDataIOManager()
    os.makedirs(home / "remote", exist_ok=True)
    cache.SetRemoteCacheDirectory(str(home / "remote"))
    transfers.SetCacheManager(cache)
    scene.SetCacheManager(cache)
    scene.SetDataIOManager(transfers)

    sys.modules["qt"], sys.modules["ctk"] = pythonqt.create_qt_module(), widgets.create_ctk_module()
    for widget in widgets.SLICER_WIDGETS:
        setattr(slicer, widget.__name__, widget)
    scripted = importlib.import_module(".scripted", __package__)
    slicer.ScriptedLoadableModule = sys.modules["slicer.ScriptedLoadableModule"] = scripted
    _install_launcher(home / "bin")
    sys.path += map(str, module_directories)


def load_module(name):
    module = importlib.import_module(name)
    getattr(module, name)(types.SimpleNamespace(path=module.__file__))
    return module
