"""What the four modules share towards Slicer: help text, Sample Data entries and the self-test's base class."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import slicer
from slicer.i18n import tr as _
from slicer.i18n import translate
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleTest

from ..layouts import registerLayouts
from ..observers import observeScene
from .manual import getPagePath
from .panel import RESEARCH_NOTICE


def _registerSample(module: Any, name: str, load: Callable[[Any], None]) -> None:
    import SampleData

    def simulate(_source: Any) -> None:
        slicer.util.selectModule(module.moduleName)
        if (panel := slicer.util.getModuleWidget(module.moduleName)).job is None:
            load(panel)

    icon = str(Path(module.parent.path).parent / "Resources" / "Icons" / f"{module.moduleName}.png")
    SampleData.SampleDataLogic.registerCustomSampleDataSource(
        category="LungFusion", sampleName=name, uris=[], fileNames=[], customDownloader=simulate, thumbnailFileName=icon
    )


def initializeModule(
    module: Any, title: str, summary: str, thesis: str, guide: str, examples: Mapping[str, Callable[[Any], None]]
) -> None:
    """Fill in a `ScriptedLoadableModule`'s description, and register layouts, samples and scene observers.

    Parameters
    ----------
    summary, thesis, guide
        The help text, the citation of the method, and the file name of the manual's page.
    examples
        By the name in Sample Data: a function that takes the module's panel and loads the example.
    """
    parent = module.parent
    parent.title = title
    parent.categories = [translate("qSlicerAbstractCoreModule", "LungFusion")]
    parent.dependencies = []
    parent.contributors = ["LungFusion developers"]
    link = _('See the <a href="{address}">guide</a>.').format(address=getPagePath(guide).as_uri())
    parent.helpText = f"{summary} {link} {RESEARCH_NOTICE}"
    parent.acknowledgementText = _("The method builds on the thesis of {source}.").format(source=thesis)

    def onStartupCompleted() -> None:
        registerLayouts()
        if hasattr(slicer.modules, "sampledata"):  # the user may have disabled that module
            for name, load in examples.items():
                _registerSample(module, name, load)

    slicer.app.connect("startupCompleted()", onStartupCompleted)
    observeScene()


class SelfTest(ScriptedLoadableModuleTest):
    """Runs each `test_` method of a subclass on an empty scene."""

    def setUp(self) -> None:
        slicer.mrmlScene.Clear()

    def runTest(self) -> None:
        for name in dir(self):
            if name.startswith("test_"):
                self.setUp()
                getattr(self, name)()
                self.delayDisplay("Test passed")
