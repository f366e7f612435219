"""Offers `scene.radiotherapy` to Slicer's Add Data dialog and to its DICOM module."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import slicer
import vtk
from slicer.i18n import tr as _

_MODALITIES = ("RTSTRUCT", "RTDOSE")
_MODALITY_TAG, _SERIES_TAG = "0008,0060", "0020,000E"
_CONFIDENCE = 0.9  # above that of Slicer's general volume readers, which omit Dose Grid Scaling
_SLICER_RT_PLUGIN = "DicomRtImportExportPlugin"


class RadiotherapyFileReader:
    """A scripted file reader. Slicer registers the subclass that is named after a module."""

    def __init__(self, parent: Any) -> None:
        self.parent = parent

    def description(self) -> str:
        return str(_("RTSTRUCT or RTDOSE"))

    def fileType(self) -> str:
        return "LungFusionRadiotherapyFile"

    def extensions(self) -> list[str]:
        return [f"{self.description()} (*.dcm)"]

    def canLoadFileConfidence(self, path: str) -> float:
        if not path.lower().endswith(".dcm"):
            return 0.0
        from lungreg import InputError
        from lungreg.io.dicom.datasets import read_dataset

        try:
            return _CONFIDENCE * (read_dataset(Path(path)).get("Modality") in _MODALITIES)
        except InputError:
            return 0.0

    def load(self, properties: dict[str, Any]) -> bool:
        from lungreg import InputError

        from .scene.radiotherapy import loadFile

        try:
            node = loadFile(path := properties["fileName"], properties.get("name") or Path(path).stem)
        except InputError as error:
            self.parent.userMessages().AddMessage(vtk.vtkCommand.ErrorEvent, str(error))
            return False
        self.parent.loadedNodes = [node.GetID()]
        return True


def registerDicomPlugin() -> None:
    """Add a plugin to the DICOM module, if the application has that. It offers nothing while SlicerRT is installed."""
    try:
        from DICOMLib import DICOMLoadable, DICOMPlugin  # type: ignore[import-not-found]
    except ImportError:
        return

    class RadiotherapyPlugin(DICOMPlugin):
        def __init__(self) -> None:
            super().__init__()
            self.loadType = _("RTSTRUCT or RTDOSE (LungFusion)")

        def examineForImport(self, fileLists: Sequence[Sequence[str]]) -> list[Any]:
            loadables: list[Any] = []
            database = slicer.dicomDatabase
            for files in () if _SLICER_RT_PLUGIN in slicer.modules.dicomPlugins else filter(None, fileLists):
                for file in files if database.fileValue(files[0], _MODALITY_TAG) in _MODALITIES else ():
                    loadables.append(loadable := DICOMLoadable())
                    loadable.name = self.defaultSeriesNodeName(database.fileValue(file, _SERIES_TAG))
                    loadable.files, loadable.tooltip = [file], loadable.name
                    loadable.selected, loadable.confidence = True, _CONFIDENCE
            return loadables

        def load(self, loadable: Any) -> Any:
            from lungreg import InputError

            from .scene.radiotherapy import loadFile

            try:
                node = loadFile(loadable.files[0], loadable.name)
            except InputError as error:
                logging.error("%s", error)  # the DICOM module reports a loadable that returns False
                return False
            self.addSeriesInSubjectHierarchy(loadable, node)
            return node

    if not hasattr(slicer.modules, "dicomPlugins"):
        slicer.modules.dicomPlugins = {}
    slicer.modules.dicomPlugins["LungFusionRadiotherapyPlugin"] = RadiotherapyPlugin
