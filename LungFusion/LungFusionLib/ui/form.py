"""Input widgets whose values are stored in the module's parameter node, and so in the saved scene."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ctk
import qt
import slicer
from slicer.i18n import tr as _
from slicer.i18n import translate

from ..jobs import toSnakeCase
from ..runs import MODEL_ATTRIBUTE

VOLUME = ("vtkMRMLScalarVolumeNode",)
MASK = ("vtkMRMLSegmentationNode", "vtkMRMLLabelMapVolumeNode")
SHAPE = (*MASK, "vtkMRMLModelNode")
SEQUENCE = ("vtkMRMLSequenceNode",)
TRANSFORM = ("vtkMRMLTransformNode",)
POINTS = ("vtkMRMLMarkupsFiducialNode",)
MISMATCH = _("Allow other patients or frames")
_MIN_FIELD_WIDTH = 110  # pixels


def splitText(text: str, separator: str = r"[;\s]+|,\s+") -> list[str]:
    """Return the non-empty items between matches of the regex `separator`. The default spares decimal commas."""
    return [item.strip() for item in re.split(separator, text) if item.strip()]


def _parseNumbers(text: str) -> list[float | None] | None:
    from lungreg import InputError
    from lungreg.io.sheets import parse_numeric_cell

    if None in (numbers := list(map(parse_numeric_cell, splitText(text)))):
        raise InputError(f"{text!r} is not understood; write numbers only.")
    return numbers or None


class Choices:
    """Synchronizes widgets with the parameter node. `choices[key]` is a widget's current value."""

    def __init__(self, onChange: Callable[[], None], reportErrors: Callable[[Any], Any]) -> None:
        """`reportErrors` wraps a slot so that its exceptions reach the panel."""
        self.reportErrors = reportErrors
        self.node: Any = None  # the parameter node; None while a scene loads or closes
        self.widgets: dict[str, Any] = {}
        self.readers: dict[str, Callable[[], Any]] = {}
        self.rawReaders: dict[str, Callable[[], Any]] = {}  # of the values as they are stored
        self.labels: dict[str, str] = {}
        self.passiveKeys: set[str] = set()  # of the rows that do not affect a result
        self.readKeys: list[str] | None = None  # if it is a list, each key that is read is appended
        self.attachedKeys: dict[str, list[str]] = {}  # by an image's key: rows that reset when it is replaced
        self.loaders: list[Callable[[], None]] = []
        self.selectors: list[Any] = []
        self.dependentKeys: dict[str, list[str]] = {}  # by a node's key: parameters that reset when it changes
        self._onChange = onChange
        self._isLoading = False

    def __getitem__(self, key: str) -> Any:
        if self.readKeys is not None:
            self.readKeys.append(key)
        return self.readers[key]()

    def getValues(self, *keys: str) -> dict[str, Any]:
        """Return the widgets' values by key."""
        return {key: self[key] for key in keys}

    def getNumber(self, key: str) -> float | None:
        """Return the only value of a row from `Form.addNumbers`, as an int if it is whole; None if the row is empty."""
        from lungreg import InputError

        number, *others = self[key] or [None]
        if others:
            raise InputError(_('"{row}" has several numbers; write one.').format(row=self.labels[key]))
        return int(number) if number is not None and number.is_integer() else number

    def getText(self, key: str, default: str = "") -> str:
        """Return the parameter node's text for `key`, or `default` if that is empty."""
        return str(self.node.GetParameter(key) or default)

    def load(self) -> None:
        """Copy the parameter node into the widgets."""
        if self.node is None or self._isLoading:
            return
        self._isLoading = True
        try:
            for load in self.loaders:
                self.reportErrors(load)()
        finally:
            self._isLoading = False
        self.reportErrors(self._onChange)()

    def store(self, **values: Any) -> None:
        """Write to the parameter node. Nodes, lists of nodes and None become references; other values become text."""
        if self.node is None or self._isLoading or slicer.mrmlScene.IsBatchProcessing():
            return
        with slicer.util.NodeModify(self.node):
            for key, value in values.items():
                if value is None or isinstance(value, list | slicer.vtkMRMLNode):
                    previous = self.node.GetNodeReference(key)
                    if ([previous] if previous else []) != value and previous is not value:
                        attachedKeys = self.attachedKeys.get(key, ()) if previous else ()
                        for dependentKey in {*self.dependentKeys.get(key, ()), *attachedKeys} - set(values):
                            self.node.UnsetParameter(dependentKey)
                            self.node.RemoveNodeReferenceIDs(dependentKey)
                    self.node.RemoveNodeReferenceIDs(key)
                    for node in value if isinstance(value, list) else filter(None, [value]):
                        self.node.AddNodeReferenceID(key, node.GetID())
                else:
                    self.node.SetParameter(key, str(value))
            self.node.Modified()


class Form:
    """Rows of labelled widgets, collapsible if there is a `title`.

    The `add` methods take the `key` of the value in `choices`, and return the widget. A key that
    names an option of the task `command` gets that option's help as its tooltip, and its default.
    Changing a row that Apply read marks the result as out of date, unless it was added while `isPassive` was set.
    """

    def __init__(self, choices: Choices, layout: Any, title: str = "", collapsed: bool = True, command: str = ""):
        self.choices, self._command = choices, command
        self.isPassive, self._lastLabel = False, ""
        self.keys: list[str] = []
        self.box = ctk.ctkCollapsibleButton() if title else qt.QWidget()
        if title:
            self.box.text, self.box.collapsed = title, collapsed
        self.layout = qt.QFormLayout(self.box)
        self.layout.fieldGrowthPolicy = qt.QFormLayout.AllNonFixedFieldsGrow
        layout.addWidget(self.box)

    def _findOption(self, key: str) -> Any:
        from lungreg.commands import TASKS

        options = TASKS[self._command].options.values() if self._command else ()
        name = toSnakeCase(key.removesuffix("Node"))
        return next((option for option in options if name in (option.parameter, option.name)), None)

    def _getDefault(self, key: str, fallback: Any) -> Any:
        option = self._findOption(key)
        return fallback if option is None or option.default is None else option.default

    def addRow(self, label: str, widget: Any, tooltip: str = "") -> Any:
        """Add `widget` without binding it. With an empty `label` it spans the row."""
        widget.toolTip, self._lastLabel = tooltip, label
        if label:
            widget.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)  # long names must not widen the panel
            widget.minimumWidth = _MIN_FIELD_WIDTH
            self.layout.addRow(label + ":", widget)
        else:
            self.layout.addRow(widget)
        return widget

    def showRow(self, key: str, isVisible: bool) -> None:
        """Show or hide a labelled row."""
        widget = self.choices.widgets[key]
        widget.setVisible(isVisible)
        self.layout.labelForField(widget).setVisible(isVisible)

    def bind(self, key: str, widget: Any, signal: str, read: Callable[[], Any], load: Callable[[], None]) -> Any:
        """Store `read()` on each `signal` of `widget`, and call `load` when the parameter node changes."""
        if not widget.toolTip and (option := self._findOption(key)):
            widget.toolTip = translate("lungreg", option.help)
        self.choices.widgets[key], self.choices.readers[key] = widget, read
        self.choices.rawReaders[key] = read
        self.choices.labels[key] = self._lastLabel.strip() or getattr(widget, "text", key)
        self.keys.append(key)
        if self.isPassive:
            self.choices.passiveKeys.add(key)
        self.choices.loaders.append(load)
        widget.connect(
            signal, lambda *_values: self.choices.reportErrors(lambda: self.choices.store(**{key: read()}))()
        )
        return widget

    def _bindProperty(self, key: str, widget: Any, name: str, signal: str, parse: Any = str, default: Any = "") -> Any:
        def load() -> None:
            value = parse(self.choices.getText(key, str(default)))
            if getattr(widget, name) != value:  # else a text cursor would jump
                setattr(widget, name, value)

        return self.bind(key, widget, signal, lambda: getattr(widget, name), load)

    def _addSelector(self, label: str, selector: Any, types: Sequence[str], tooltip: str, noneText: str) -> Any:
        selector.nodeTypes = list(types)
        selector.showChildNodeTypes = "vtkMRMLTransformNode" in types
        selector.noneEnabled, selector.noneDisplay = bool(noneText), noneText
        selector.addEnabled = selector.removeEnabled = selector.selectNodeUponCreation = False
        selector.setMRMLScene(slicer.mrmlScene)
        return self.addRow(label, selector, tooltip)

    def addNode(self, key: str, label: str, types: Sequence[str], tooltip: str = "", noneText: str = "") -> Any:
        """Add a selector of one node of the classes `types`. `noneText` labels the empty selection."""
        selector = self._addSelector(label, slicer.qMRMLNodeComboBox(), types, tooltip, noneText or _("None"))
        self.choices.selectors.append(selector)

        def load() -> None:
            selector.setCurrentNode(self.choices.node.GetNodeReference(key))

        return self.bind(key, selector, "currentNodeChanged(vtkMRMLNode*)", lambda: selector.currentNode(), load)

    def addModel(self, key: str, label: str, noneText: str = "") -> None:
        """Add a selector of a deformation model's node."""
        selector = self.addNode(key, label, ["vtkMRMLTextNode"], _("Made or loaded in SDM Training."), noneText)
        selector.addAttribute("vtkMRMLTextNode", MODEL_ATTRIBUTE)  # ignored until the type is set

    def addNodes(self, key: str, label: str, types: Sequence[str], tooltip: str = "") -> Any:
        """Add a checkable list of nodes. Its value is a list in the scene's order."""
        selector = self._addSelector(label, slicer.qMRMLCheckableNodeComboBox(), types, tooltip, "")

        def load() -> None:
            count = self.choices.node.GetNumberOfNodeReferences(key)
            storedNodes = {self.choices.node.GetNthNodeReference(key, index) for index in range(count)} - {None}
            for node in storedNodes ^ set(selector.checkedNodes()):
                selector.setCheckState(node, qt.Qt.Checked if node in storedNodes else qt.Qt.Unchecked)

        return self.bind(key, selector, "checkedNodesChanged()", lambda: list(selector.checkedNodes()), load)

    def addSegments(self, key: str, label: str, types: Sequence[str], tooltip: str = "", noneText: str = "") -> None:
        """Add a node selector with a segment filter. Its value is a node, or (segmentation, segment ID, ...)."""
        selector = self.addNode(key + "Node", label, types, tooltip, noneText)
        segments = slicer.qMRMLSegmentSelectorWidget()
        segments.multiSelection = segments.noneEnabled = segments.horizontalLayout = True
        segments.segmentationNodeSelectorVisible = segments.selectNodeUponCreation = False
        segments.setMRMLScene(slicer.mrmlScene)
        self.addRow("    " + _("Limit to"), segments, _("Tick segments to use only those. None: use all."))

        def isSegmentation() -> bool:
            return isinstance(selector.currentNode(), slicer.vtkMRMLSegmentationNode)

        def load() -> None:
            segments.setCurrentNode(selector.currentNode() if isSegmentation() else None)
            segments.setSelectedSegmentIDs(self.choices.getText(key + "Segment").split("|"))
            self.showRow(key + "Segment", isSegmentation())

        def read() -> Any:
            segmentIds = segments.selectedSegmentIDs() if isSegmentation() else ()
            return (selector.currentNode(), *segmentIds) if segmentIds else selector.currentNode()

        signal = "segmentSelectionChanged(QStringList)"
        self.bind(key + "Segment", segments, signal, lambda: "|".join(segments.selectedSegmentIDs()), load)
        self.choices.widgets[key], self.choices.readers[key] = selector, read
        self.choices.dependentKeys[key + "Node"] = [key + "Segment"]

    def addText(self, key: str, label: str, placeholder: str, tooltip: str = "") -> Any:
        """Add a line edit."""
        edit = self.addRow(label, qt.QLineEdit(), tooltip)
        edit.placeholderText = placeholder
        return self._bindProperty(key, edit, "text", "textChanged(QString)")

    def addNumbers(self, key: str, label: str, placeholder: str, tooltip: str = "") -> None:
        """Add a line edit whose value is a list of numbers, or None. Reading it may raise InputError."""
        edit = self.addText(key, label, placeholder, tooltip)
        self.choices.readers[key] = lambda: _parseNumbers(edit.text)

    def addNames(self, key: str, label: str, placeholder: str, tooltip: str = "", separator: str = "[,;]") -> None:
        """Add a line edit whose value is the list of names between matches of the regex `separator`, or None."""
        edit = self.addText(key, label, placeholder, tooltip)
        self.choices.readers[key] = lambda: splitText(edit.text, separator) or None

    def addFile(self, key: str, label: str, tooltip: str = "") -> Any:
        """Add a path edit."""
        edit = self.addRow(label, ctk.ctkPathLineEdit(), tooltip)
        return self._bindProperty(key, edit, "currentPath", "currentPathChanged(QString)")

    def addDirectory(self, key: str, label: str, tooltip: str = "") -> None:
        """Add a path edit for a directory."""
        self.addFile(key, label, tooltip).filters = ctk.ctkPathLineEdit.Dirs

    def addChoice(self, key: str, label: str, options: Mapping[str, str], tooltip: str = "") -> Any:
        """Add a combo box. `options` maps values to their text; the first is the default unless the task has one."""
        box, values = self.addRow(label, qt.QComboBox(), tooltip), list(options)
        box.addItems(list(options.values()))
        default = self._getDefault(key, values[0])

        def load() -> None:
            stored = self.choices.getText(key)
            box.currentIndex = values.index(stored if stored in values else default)

        return self.bind(key, box, "currentIndexChanged(int)", lambda: values[box.currentIndex], load)

    def addNumber(
        self, key: str, label: str, default: float, limits: tuple[float, float], decimals: int = 2, tooltip: str = ""
    ) -> Any:
        """Add a spin box."""
        box = self.addRow(label, qt.QDoubleSpinBox(), tooltip)
        box.decimals, box.keyboardTracking = decimals, False
        box.setRange(*limits)
        return self._bindProperty(key, box, "value", "valueChanged(double)", float, default)

    def addCheckBox(self, key: str, label: str, tooltip: str = "") -> Any:
        """Add a check box."""
        box, default = self.addRow("", qt.QCheckBox(label), tooltip), self._getDefault(key, False)
        return self._bindProperty(key, box, "checked", "toggled(bool)", lambda text: text == "True", default)

    def addButton(self, text: str, action: Callable[[], object], tooltip: str = "") -> Any:
        """Add a button that calls `action`, and shows its exceptions in the panel."""
        button = self.addRow("", qt.QPushButton(text), tooltip)
        button.connect("clicked(bool)", lambda _checked: self.choices.reportErrors(action)())
        return button
