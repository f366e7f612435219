"""The parts of every panel: scrolling rows, the status and progress below them, and the shown result."""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import qt
from slicer.i18n import tr as _

from ..runs import Run

OUT_OF_DATE = "out of date"  # in place of a verdict
_MAX_LINK_COUNT = 8
_COLOURS = {"good": "#cfeed8", "check": "#ffe9a8", "failed": "#f9cfcf", OUT_OF_DATE: "#d8d8d8"}
_MAX_STATUS_HEIGHT = 110  # pixels; a longer text scrolls
_MIN_WIDTH = 240


def createTextLabel(text: str = "") -> Any:
    """Return a wrapping label that never interprets its text as HTML."""
    label = qt.QLabel(text)
    label.textFormat = qt.Qt.PlainText
    label.wordWrap = True
    return label


def renderFigures(rows: Sequence[Sequence[str]]) -> str:
    """Return an HTML table of `rows`, each a name followed by values."""
    lines = "".join(
        f"<tr><td>{html.escape(name)}</td>"
        + "".join(f'<td align="right"><b>{html.escape(cell)}</b></td>' for cell in cells)
        + "</tr>"
        for name, *cells in rows
    )
    return f'<table width="100%" cellspacing="2">{lines}</table>'


def addButtonRow(layout: Any, *texts: str) -> list[Any]:
    """Add a row of buttons to `layout`, and return them."""
    row, buttons = qt.QHBoxLayout(), [qt.QPushButton(text) for text in texts]
    for button in buttons:
        row.addWidget(button)
    layout.addLayout(row)
    return buttons


def _createScrollArea(content: Any) -> Any:
    area = qt.QScrollArea()
    area.setWidget(content)
    area.widgetResizable = True
    area.frameShape = qt.QFrame.NoFrame
    area.horizontalScrollBarPolicy = qt.Qt.ScrollBarAlwaysOff
    return area


class Controls:
    """The scrolling `rows`, above a `status` label and a `progress` bar that are always visible."""

    def __init__(self, layout: Any) -> None:
        self.content = qt.QWidget()
        self.rows = qt.QVBoxLayout(self.content)
        self.rows.setContentsMargins(0, 0, 0, 0)
        self.area = _createScrollArea(self.content)
        # It then takes the remaining space, so that Slicer's outer scroll area does not scroll.
        self.area.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Ignored)
        self.area.setMinimumSize(_MIN_WIDTH, 60)
        layout.addWidget(self.area, 1)

        self.resultLayout = qt.QVBoxLayout()  # for the result's selectors, which must not scroll out of sight
        layout.addLayout(self.resultLayout)
        self.status = createTextLabel()
        self.status.textInteractionFlags = qt.Qt.TextSelectableByMouse
        self.status.margin = 4
        self._statusArea = _createScrollArea(self.status)
        self._statusArea.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
        # The text is set before a reopened panel has its width, and overflows once it has.
        self._statusArea.setVerticalScrollBar(scrollBar := qt.QScrollBar())
        scrollBar.connect("rangeChanged(int,int)", lambda *_range: self._fitStatus())
        self.progress = qt.QProgressBar()
        layout.addWidget(self._statusArea)
        layout.addWidget(self.progress)
        self.showStatus("")

    def showStatus(self, text: str, verdict: str = "") -> None:
        """Show `text` on the background colour of `verdict`."""
        self.status.text = text
        self.status.styleSheet = f"background: {_COLOURS[verdict]}; color: black;" if verdict else ""
        self._fitStatus()
        self._statusArea.visible = bool(text)

    def _fitStatus(self) -> None:
        width = max(self.area.width, _MIN_WIDTH) - 20  # for a scroll bar
        height = max(self.status.heightForWidth(width), 0)
        self._statusArea.setFixedHeight(min(height, _MAX_STATUS_HEIGHT))


def _createRichLabel() -> Any:
    label = qt.QLabel()
    label.textFormat, label.wordWrap = qt.Qt.RichText, True
    return label


def _setItems(box: Any, texts: Sequence[str]) -> bool:
    """Replace the items of a combo box if they differ from `texts`, and return whether they did."""
    if isChanged := [box.itemText(index) for index in range(box.count)] != list(texts):
        box.clear()
        box.addItems(list(texts))
    return isChanged


class ResultView:
    """Selectors of the run and of its output in the views; its figures, the links to its findings, and its files."""

    def __init__(self, panel: Any) -> None:
        self._panel = panel
        self._run: Run | None = None
        self._runs: list[Run | None] = []
        self._outputKeys: list[str] = []
        self._locations: list[Any] = []
        self.figures, self.findingLinks = _createRichLabel(), _createRichLabel()
        self.figures.margin = 6
        panel.controls.rows.addWidget(self.figures)  # a form would cut off its wrapped lines
        self.reportButton, self.exportButton = addButtonRow(panel.controls.rows, _("Save report..."), _("Export..."))
        self.reportButton.toolTip = _("One HTML page with the verdict, pictures and tables. It names no patient.")
        self.exportButton.toolTip = _("Computes this run again, and writes what the command line writes.")
        self.runBox, self.outputBox, row = qt.QComboBox(), qt.QComboBox(), qt.QHBoxLayout()
        self.runBox.toolTip = _("The scene's runs. Choosing one restores its inputs, views, tables and report.")
        self.outputBox.toolTip = _("Puts the result, or one of its maps, tables or plots, into the views.")
        self._label = qt.QLabel(_("Show:"))
        row.addWidget(self._label)
        for box in (self.runBox, self.outputBox):
            box.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
            row.addWidget(box, 1)
        panel.controls.resultLayout.addLayout(row)
        panel.controls.resultLayout.addWidget(self.findingLinks)
        self.runBox.connect("activated(int)", panel.reportErrors(self._selectRun))
        self.outputBox.connect("activated(int)", panel.reportErrors(self._showOutput))
        self.findingLinks.connect("linkActivated(QString)", panel.reportErrors(self._jumpToFinding))
        self.reportButton.connect("clicked(bool)", lambda _checked: panel.reportErrors(self._saveReport)())
        self.exportButton.connect("clicked(bool)", lambda _checked: panel.reportErrors(self._export)())

    def update(self, runs: Sequence[Run], run: Run | None, isOutOfDate: bool) -> None:
        """Offer `runs`, and show `run`, which may be None. If it `isOutOfDate`, its figures and files are withheld."""
        isIdle, currentRun = self._panel.job is None, None if isOutOfDate else run
        self._runs = [*runs] if run in runs else [run, *runs]
        _setItems(self.runBox, [each.getText("Name") or each.table.GetName() if each else "" for each in self._runs])
        self.runBox.currentIndex = self._runs.index(run)
        self.runBox.visible = self._label.visible = any(self._runs)
        self.runBox.enabled = self.exportButton.enabled = isIdle
        self.outputBox.visible = run is not None
        titles = {"": _("Overview"), **(run.listViewableOutputs() if run else {})}
        if _setItems(self.outputBox, list(titles.values())) or run != self._run:
            self.outputBox.currentIndex = 0
        self._run, self._outputKeys = run, list(titles)
        self.figures.text = renderFigures(currentRun.figures) if currentRun else ""
        self.figures.visible = bool(currentRun and currentRun.figures)
        self.reportButton.visible = bool(currentRun and currentRun["report"])
        self.exportButton.visible = bool(currentRun and currentRun.getText("Task"))
        self._showFindingLinks(currentRun if isIdle else None)

    def _showFindingLinks(self, run: Run | None) -> None:
        findings = []
        if run is not None:
            from ..scene.locations import listLocatedFindings

            byLocation = {tuple(map(round, each.location_mm or ())): each for each in listLocatedFindings(run.quality)}
            findings = [*byLocation.values()][:_MAX_LINK_COUNT]
        self._locations = [finding.location_mm for finding in findings]
        texts = [", ".join(f"{mm:z.0f}" for mm in location) for location in self._locations]
        links = (f'<a href="{index}">({text.replace(" ", "&nbsp;")})</a>' for index, text in enumerate(texts))
        self.findingLinks.text = html.escape(_("Go to finding at:")) + " " + " ".join(links)
        lines = (f"<p>({text}): {html.escape(each.message)}</p>" for text, each in zip(texts, findings, strict=True))
        self.findingLinks.toolTip = "".join(lines)
        self.findingLinks.visible = bool(findings)

    def _jumpToFinding(self, link: str) -> None:
        from ..scene.locations import jumpTo

        jumpTo(self._locations[int(link)])

    def _selectRun(self, index: int) -> None:
        if run := self._runs[index]:
            self._panel.selectRun(run)
            self.outputBox.currentIndex = 0

    def _showOutput(self, index: int) -> None:
        from ..scene.display import showRun

        if self._run is not None:
            showRun(self._run, self._outputKeys[index])

    def _saveReport(self) -> None:
        self._panel.requireCurrentRun()
        path = qt.QFileDialog.getSaveFileName(self._panel.parent, _("Save report"), "report.html", "HTML (*.html)")
        if not path:
            return
        from lungreg.io.output import stage_file

        with stage_file(Path(path), overwrite=True) as stagedPath:  # the dialog has confirmed overwriting
            stagedPath.write_text(self._panel.renderReport(), encoding="utf-8")

    def _export(self) -> None:
        if directory := qt.QFileDialog.getExistingDirectory(self._panel.parent, _("Export into a new folder in")):
            self._panel.exportRun(Path(directory))
