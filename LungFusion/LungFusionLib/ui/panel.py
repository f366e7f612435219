"""The base class of the four panels: inputs, Apply and Cancel, progress, verdict and output files."""

import itertools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import qt
import slicer
import vtk
from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleWidget
from slicer.util import VTKObservationMixin

from .. import jobs
from ..runs import ImportedResult, Run, listRuns
from . import snapshots
from .controls import OUT_OF_DATE, Controls, ResultView, addButtonRow, createTextLabel
from .form import Choices, Form
from .manual import renderManual

RESEARCH_NOTICE = _("Research software. Not a medical device, and not for clinical decisions.")
_POLL_MILLISECONDS = 30
_FILE_POLL_MILLISECONDS = 2000  # while the shown run has input files, which emit no events
_MODULES_BY_KIND = {
    "fusion": "LungFusion",
    "model": "SDMTraining",
    "shapes": "ShapeSimilarity",
}  # of runs that name none
# The inputs to which earlier releases stored a reference, by the key of their row.
_REFERENCES_BY_KIND = {"fusion": {"ct": "moving"}, "registration": {"fixed": "fixed", "moving": "moving"}}
_BEFORE_SELECTORS, _AFTER_SELECTORS = 100.0, -100.0  # observer priorities


class TaskPanel(ScriptedLoadableModuleWidget, VTKObservationMixin):
    """A module's widget sets the class attributes, and overrides the methods above `setup`.

    Attributes
    ----------
    command
        The main task, whose declaration gives the rows their tooltips and defaults.
    taskTitles
        By command, if Apply can run several tasks. Those besides `command` are added with `addTask`.
    inputTasks
        The tasks that use the rows of `addInputs`, if there are several.
    exampleTooltip
        Describes what Load example adds.
    rowsByOption
        Where the panel sets each option of the core that an error or a finding may refer to.
    keysByArgument
        By task and argument name: the key of its row, if that differs. It serves to select a script's run.
    imported
        The `ImportedResult` of the latest task in this session.
    """

    command = ""
    taskTitles: Mapping[str, str] = {}
    inputTasks: Sequence[str] = ()
    exampleTooltip = ""
    rowsByOption: Mapping[str, str] = {}
    keysByArgument: Mapping[tuple[str, str], str] = {}
    imported: Any = None

    def createLogic(self) -> Any:
        """Return the module's logic."""
        raise NotImplementedError

    def addInputs(self, form: Form) -> None:
        """Add the main task's rows at the top."""
        raise NotImplementedError

    def addSections(self) -> None:
        """Add the collapsible sections below the result."""

    def canApply(self) -> bool:
        """Return whether the selected task has its required inputs."""
        raise NotImplementedError

    def apply(self) -> None:
        """Start the main task."""
        raise NotImplementedError

    def setup(self) -> None:
        ScriptedLoadableModuleWidget.setup(self)
        VTKObservationMixin.__init__(self)
        self.logic = self.createLogic()
        self.job: jobs.Job[Any] | None = None
        self._actions: dict[str, Callable[[], object]] = {self.command: self.apply}
        self._forms: list[tuple[Form, Sequence[str]]] = []  # each with the tasks for which it is visible
        self._inputForms: list[Form] = []
        self._shownVerdict: tuple[Any, str, str] | None = None  # the run's table node, quality as JSON, and change
        self._observedRun: tuple[Run | None, str] = None, ""  # with its recorded inputs
        self._exportParent: Path | None = None  # set while `exportRun` calls the task's action
        self._refreshedState: Any = None  # what `refresh` last showed: the change, the runs and the table
        self._isAdvancing, self._isEntered = False, True
        self._checkTimer = qt.QTimer()
        self._checkTimer.setSingleShot(True)
        self._checkTimer.connect("timeout()", lambda: self.reportErrors(self._checkInputs)())
        self._fileTimer = qt.QTimer()
        self._fileTimer.interval = _FILE_POLL_MILLISECONDS
        self._fileTimer.connect("timeout()", self._onInputModified)
        self.choices = Choices(self.refresh, self.reportErrors)
        self._addControls()
        self._inputLayout = qt.QVBoxLayout()
        self.controls.rows.addLayout(self._inputLayout)
        if self.taskTitles:
            form = self.addInputForm(tasks=list(self.taskTitles))
            form.isPassive = True
            form.addChoice("task", _("Task"), self.taskTitles, _("What Apply does."))
        self.addInputs(self.addInputForm(tasks=self.inputTasks))
        self.resultView = ResultView(self)
        self.addSections()
        form = self.addSection(_("Files"), tasks=list(self.taskTitles))
        form.isPassive = True
        tooltip = _("Each run then also writes what the command line writes, into a new folder in this one.")
        form.addDirectory("filesFolder", _("Save runs in"), tooltip)
        self.addFileOptions(form)
        self.controls.rows.addStretch(1)
        self.controls.rows.addWidget(createTextLabel(RESEARCH_NOTICE))

        self.timer = qt.QTimer()
        self.timer.interval = _POLL_MILLISECONDS
        self.timer.connect("timeout()", self._advance)
        scene = slicer.mrmlScene
        self.addObserver(scene, scene.StartCloseEvent, self._onSceneClosing)
        self.addObserver(scene, scene.NodeAboutToBeRemovedEvent, self._onNodeRemoving, priority=_BEFORE_SELECTORS)
        # Selectors clear themselves while a scene loads, which must not be stored as the user's input.
        self.addObserver(scene, scene.StartImportEvent, self._releaseParameterNode, priority=_BEFORE_SELECTORS)
        for event in (scene.EndCloseEvent, scene.EndImportEvent):
            self.addObserver(scene, event, self._observeParameterNode, priority=_AFTER_SELECTORS)
        for event in (scene.NodeAddedEvent, scene.NodeRemovedEvent, scene.EndBatchProcessEvent):
            self.addObserver(scene, event, self._onSceneChanged)
        self._observeParameterNode()
        renderManual()

    def addFileOptions(self, form: Form) -> None:
        """Override this to add rows to the Files section."""

    def _addControls(self) -> None:
        self.controls = Controls(self.layout)
        self.progressBar, self.statusLabel = self.controls.progress, self.controls.status
        buttons = addButtonRow(self.layout, _("Load example"), _("Apply"), _("Cancel"))
        self.exampleButton, self.applyButton, self.cancelButton = buttons
        self.exampleButton.toolTip = self.exampleTooltip
        self.jobButtons = [self.exampleButton]  # disabled while a job runs
        self.applyButton.connect("clicked(bool)", lambda _checked: self.reportErrors(self._runAction)())
        self.cancelButton.connect("clicked(bool)", lambda _checked: self._onCancel())
        self.exampleButton.connect("clicked(bool)", lambda _checked: self.reportErrors(self.loadExample)())

    def addSection(self, title: str, collapsed: bool = True, *, command: str = "", tasks: Sequence[str] = ()) -> Form:
        """Add a collapsible form below the result, visible for `tasks` or else for the task `command`."""
        form = Form(self.choices, self.controls.rows, title, collapsed, command or self.command)
        self._forms.append((form, tasks or [command or self.command]))
        return form

    def addInputForm(self, command: str = "", tasks: Sequence[str] = ()) -> Form:
        """Add a form above the result. The arguments are those of `addSection`."""
        form = Form(self.choices, self._inputLayout, command=command or self.command)
        self._inputForms.append(form)
        self._forms.append((form, tasks or [command or self.command]))
        return form

    def addTask(self, command: str, action: Callable[[], object]) -> Form:
        """Make Apply call `action` for the task `command`, and return the form for its main inputs."""
        self._actions[command] = action
        return self.addInputForm(command)

    @property
    def task(self) -> str:
        """The selected task's command."""
        return str(self.choices["task"]) if self.taskTitles else self.command

    @property
    def resultTable(self) -> Any:
        """The main table node of the run that the panel shows; None without one, or while another task is selected."""
        table = self.choices.node.GetNodeReference("resultTable") if self.choices.node else None
        task = table and (Run(table).getText("Task") or Run(table).getText("Command"))
        return table if task == self.task or task not in self._actions else None

    @property
    def currentRun(self) -> Run | None:
        """The shown run; None without one, or if it is out of date. Only this run may be computed from."""
        return Run(self.resultTable) if self.resultTable and not self._findChange() else None

    def requireCurrentRun(self) -> Run:
        """Return `currentRun`, or raise LungregError if there is none."""
        from lungreg import LungregError

        if (run := self.currentRun) is None:
            self.refresh()
            raise LungregError(_("The result is missing or out of date; press Apply."))
        return run

    def _findChange(self) -> str:
        """Return a clause that says why the shown run is out of date; empty if it is not."""
        if self.resultTable is None:
            return ""
        from ..scene.dependencies import findChange

        run = Run(self.resultTable)
        if key := snapshots.findChangedKey(self.choices, snapshots.loadSnapshot(run)):
            return str(_('the choice of "{row}" has changed').format(row=self.choices.labels[key]))
        if key := snapshots.findChangedFile(self.choices, run):
            return str(_('the content of "{row}" has changed').format(row=self.choices.labels[key]))
        return findChange(run)

    def listRuns(self) -> list[Run]:
        """Return the scene's runs that this module made, oldest first."""
        return [
            run
            for run in listRuns()
            if self.moduleName
            == (run.getText("Module") or _MODULES_BY_KIND.get(run.getText("Kind"), "PFOFRegistration"))
        ]

    def selectRun(self, run: Run) -> None:
        """Show `run`, with the task, the choices and the views that it had."""
        from ..scene.display import showRun

        task = run.getText("Task") or run.getText("Command")
        task, snapshot = task if task in self._actions else self.task, snapshots.loadSnapshot(run)
        if not run.getText("Choices"):
            snapshot = self._inferSnapshot(run, task)
        values = {key: list(filter(None, v)) if isinstance(v, list) else v for key, v in snapshot.items()}
        self._shownVerdict = None
        self.choices.store(resultTable=run.table, task=task, **values)
        showRun(run)

    def _takeInputSnapshot(self, task: str) -> snapshots.Snapshot:
        """Return the values of the rows above the result."""
        forms = [form for form, tasks in self._forms if form in self._inputForms and task in tasks]
        return snapshots.takeSnapshot(self.choices, [key for form in forms for key in form.keys])

    def _inferSnapshot(self, run: Run, task: str) -> snapshots.Snapshot:
        """Return the nodes that the rows would have had for a run from a script or from an earlier release."""
        inputs = [(self.keysByArgument.get((task, name), name), node) for name, node in run.listInputs()]
        snapshot: snapshots.Snapshot = {}
        if inputs:
            snapshot = {key: [] for key, value in self._takeInputSnapshot(task).items() if isinstance(value, list)}
        else:
            references = _REFERENCES_BY_KIND.get(run.getText("Kind"), {})
            inputs = [(key, run[reference]) for key, reference in references.items() if run[reference]]
        for name in dict(inputs):
            for key in {name, name + "Node"} & self.choices.rawReaders.keys():
                snapshot[key] = [node for each, node in inputs if each == name]
        return snapshot

    def _adoptRun(self, run: Run) -> None:
        """Give a run that has no choices those that are known or else selected, so that a change is detected."""
        from ..scene.dependencies import describeInputs, storeInputs

        snapshot = self._takeInputSnapshot(self.task) | self._inferSnapshot(run, self.task)
        snapshots.storeSnapshot(run, snapshot)
        if not run.getText("Inputs"):
            nodes = [(key, node) for key, value in snapshot.items() if isinstance(value, list) for node in value]
            storeInputs(run, describeInputs(nodes))

    def _observeInputs(self, run: Run | None) -> None:
        if (state := (run, run.getText("Inputs") if run else "")) == self._observedRun:
            return
        self._observedRun = state
        self.removeObservers(self._onInputModified)
        if run is not None:
            from ..scene.dependencies import listDependencies

            for node in listDependencies(run):
                self.addObserver(node, vtk.vtkCommand.AnyEvent, self._onInputModified)

    def _onInputModified(self, *_event: Any) -> None:
        if self._isEntered:  # else `enter` checks, which spares a checksum after each stroke in the Segment Editor
            self._checkTimer.start(0)

    def _onSceneChanged(self, *_event: Any) -> None:
        self._onInputModified()

    def _checkInputs(self) -> None:
        if self.choices.node is not None and self.job is None and not slicer.mrmlScene.IsBatchProcessing():
            state = self._findChange(), self.listRuns(), self.resultTable
            isUnadopted = self.resultTable and not Run(self.resultTable).getText("Choices")
            if isUnadopted or state != self._refreshedState:
                self.refresh()

    def loadExample(self) -> None:
        """Start simulating the example, which `onExample` then selects."""
        self.startJob(self.onExample, self.logic.loadExample)

    def onExample(self, nodes: Any) -> None:
        """Select the `nodes` from the logic's `loadExample`."""
        self.choices.store(**nodes)

    def reportErrors(self, action: Callable[..., object]) -> Callable[..., None]:
        """Wrap a slot, so that any exception is shown as the status. PythonQt would only print it."""

        def call(*arguments: Any) -> None:
            try:
                action(*arguments)
            except Exception as error:
                self._showError(error)

        return call

    def _showError(self, error: Exception) -> None:
        from lungreg import LungregError

        if isinstance(error, LungregError):
            self.showStatus(str(error), "failed", error.options)
        else:
            logging.error("A LungFusion task failed", exc_info=error)
            text = _("The task stopped on {kind}: {error}")
            self.showStatus(text.format(kind=type(error).__name__, error=error), "failed")

    def renderReport(self) -> str:
        """Return the HTML that Save report writes."""
        return Run(self.resultTable).report

    def enter(self) -> None:
        from ..worker.client import startEarly

        self._isEntered = True
        startEarly()
        self.choices.load()  # another module may have changed the inputs

    def exit(self) -> None:
        self._isEntered = False

    def cleanup(self) -> None:
        self.cancel()
        self._checkTimer.stop()
        self._fileTimer.stop()
        self.removeObservers()

    def refresh(self) -> None:
        """Update the widgets. It is called whenever an input or the job changes."""
        isRunning = self.job is not None
        self.applyButton.enabled = not isRunning and self.canApply()
        for form, tasks in self._forms:
            form.box.visible = self.task in tasks
        # Cancel has its own position, where the second click of a double-click on Apply cannot reach it.
        self.cancelButton.enabled = self.progressBar.visible = isRunning
        for button in self.jobButtons:
            button.enabled = not isRunning
        run = Run(self.resultTable) if self.resultTable else None
        if run and not run.getText("Choices") and not slicer.mrmlScene.IsBatchProcessing():
            self._adoptRun(run)
        self._observeInputs(run)
        if run and run.getText("Files"):
            self._fileTimer.start()
        else:
            self._fileTimer.stop()
        change, runs, _table = self._refreshedState = self._findChange(), self.listRuns(), self.resultTable
        self.resultView.update(runs, run, bool(change))
        if not isRunning:
            self._showVerdict(run, change)

    def _showVerdict(self, run: Run | None, change: str) -> None:
        """Show it once for each run and `change`, so that it does not replace a later message."""
        previous = self._shownVerdict
        self._shownVerdict = (run.table, run.getText("Verdict"), change) if run else None
        if previous == self._shownVerdict:
            return
        if run is None:
            self.showStatus("")
        elif change:
            text = _("Out of date: {change} since this result was computed. Press Apply.")
            self.showStatus(text.format(change=change), OUT_OF_DATE)
        elif run.quality is None:
            self.showStatus(_("This result was saved without a verdict. Run it again for one."), "check")
        else:
            options = [name for finding in run.quality.findings for name in finding.values.get("options", ())]
            self.showStatus(str(run.quality), run.quality.verdict, options)

    def showStatus(self, text: str, verdict: str = "", options: Sequence[str] = ()) -> None:
        """Show `text` above the buttons in the colour of `verdict`, then the rows that set the core's `options`."""
        if rows := "; ".join(row for option, row in self.rowsByOption.items() if option in options):
            text += " " + _("In this panel: {rows}.").format(rows=rows)
        self.controls.showStatus(text, verdict)

    def showResult(self, imported: ImportedResult) -> None:
        """Make this run the one that the panel shows."""
        self.imported, self._shownVerdict, run = imported, None, Run(imported.table)
        run.setText("Module", self.moduleName)
        run.setText("Choices", run.getText("Choices") or "{}")
        self.choices.store(resultTable=imported.table)

    def _runAction(self) -> None:
        """Call the selected task's action, and record which rows it reads."""
        self.choices.readKeys = []
        try:
            self._actions[self.task]()
        finally:
            self.choices.readKeys = None

    def exportRun(self, parent: Path) -> None:
        """Compute the shown run again, and write its files into a new directory in `parent`. It adds no node."""
        self.requireCurrentRun()
        self._exportParent = parent
        try:
            self._runAction()
        finally:
            self._exportParent = None

    def startTask(self, method: Any, /, *data: Any, **options: Any) -> None:
        """`startJob` for a task of the core: also write the files that the user asked for, and show the result."""
        keys, self.choices.readKeys = self.choices.readKeys or [], None
        task, snapshot = self.task, snapshots.takeSnapshot(self.choices, keys)
        checksums = snapshots.describeFiles(self.choices, snapshot)

        def onFinished(imported: ImportedResult) -> None:
            snapshots.storeSnapshot(run := Run(imported.table), snapshot)
            run.setText("Task", task)
            run.setText("Files", json.dumps(checksums) if checksums else None)
            run.setText("Directory", str(options["folder"]) if "folder" in options else None)
            self.showResult(imported)

        if parent := self.filesParent:
            directories = (Path(parent, f"{method.__name__}-{number}") for number in itertools.count(1))
            options["folder"] = next(directory for directory in directories if not directory.exists())
        elif options.get("dicom"):
            return self.showStatus(_("DICOM needs a folder; choose one under Files."), "failed")
        self.startJob(onFinished, method, *data, **options)

    @property
    def filesParent(self) -> Path | str:
        """The directory in which the task that is being started writes its files; empty if it writes none."""
        return self._exportParent or str(self.choices["filesFolder"])

    def startJob(self, onFinished: Callable[[Any], None], method: Any, /, *data: Any, **options: Any) -> None:
        """Start a logic's `blocking` `method`, advance it from a timer, and pass its result to `onFinished`."""
        if self.job is not None:
            return
        slicer.app.applicationLogic().GetInteractionNode().SwitchToViewTransformMode()  # ends placing points
        self.job, self._onFinished = jobs.startJob(method, *data, **options), onFinished
        self.job.exportDirectory = self._exportParent and options["folder"]
        self.refresh()
        self.timer.start()
        self.progressBar.value = 0
        self.showStatus(self.job.status[1])
        self._advance()

    def _onCancel(self) -> None:
        if not (self.job and self.job.isImporting):
            self.cancel()

    def cancel(self) -> None:
        """Cancel the running job, if any."""
        if self.job is not None:
            self.job.cancel()
            self._finish(_("Cancelled."))

    def _advance(self) -> None:
        from lungreg import Cancelled

        job = self.job
        if job is None or self._isAdvancing:  # the timer also fires while the job handles events
            return
        self._isAdvancing = True
        try:
            isRunning = job.advance()
            if job is not self.job:  # it was cancelled while it handled events
                job.cancel()
            elif isRunning:
                self.progressBar.value = round(100 * job.status[0])
                self.showStatus(job.status[1])
            else:
                self._shownVerdict = None
                self._finish()
                self._onFinished(job.result)
        except Cancelled:
            if job is self.job:
                self._finish(_("Cancelled."))
        except jobs.Exported:
            self._finish(_("The files are in {directory}.").format(directory=job.exportDirectory))
        except Exception as error:
            self._finish()
            self._showError(error)
        finally:
            self._isAdvancing = False

    def _finish(self, text: str = "") -> None:
        """End the job, and show `text` in place of the shown run's verdict."""
        self.timer.stop()
        self.job = None
        self.showStatus("")
        self.reportErrors(self.refresh)()
        if text:
            self.showStatus(text)

    def _releaseParameterNode(self, *_event: Any) -> None:
        self.removeObservers(self._onParametersModified)
        self.choices.node = None

    def _observeParameterNode(self, *_event: Any) -> None:
        self._releaseParameterNode()
        self.choices.node = self.logic.getParameterNode()
        self.addObserver(self.choices.node, "ModifiedEvent", self._onParametersModified)
        self.choices.load()

    def _onParametersModified(self, *_event: Any) -> None:
        self.choices.load()

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _onNodeRemoving(self, _scene: Any, _event: str, node: Any) -> None:
        """Deselect `node`. A selector would otherwise select its neighbour, which Apply might then overwrite."""
        for selector in self.choices.selectors:
            if selector.currentNode() is node:
                selector.setCurrentNode(None)

    def _onSceneClosing(self, *_event: Any) -> None:
        self._releaseParameterNode()
        self.imported = self._shownVerdict = None
        self.showStatus("")
        self.cancel()
