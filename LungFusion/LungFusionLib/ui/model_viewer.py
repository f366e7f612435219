"""A model's plots, and sliders that move its surface along the modes."""

from typing import Any

import ctk
import qt
from slicer.i18n import tr as _

from ..runs import MODEL_PLOTS, MODEL_WEIGHTS
from .form import Form

_SLIDER_COUNT = 5


class ModelViewer:
    """Widgets that inspect the model under the key "model"."""

    def __init__(self, form: Form, panel: Any) -> None:
        self._panel, self._choices = panel, form.choices
        self._model: Any = None
        form.addChoice("plot", _("Plot"), MODEL_PLOTS, _("Which of the model's plots to show."))
        self.plotButton = form.addButton(_("Show plot"), self._showPlot)
        self._firstModeBox = form.addNumber(
            "firstMode", _("First mode"), 1, (1, 999), 0, _("Of sliders and normal plots.")
        )
        self._labels = [qt.QLabel() for _row in range(_SLIDER_COUNT)]
        self.sliders = [self._addSlider(form, row) for row in range(_SLIDER_COUNT)]
        self.surfaceButton = form.addButton(_("Show the mean surface"), self._showMean)

    def _addSlider(self, form: Form, row: int) -> Any:
        slider = ctk.ctkSliderWidget()
        slider.minimum, slider.maximum, slider.singleStep = -3.0, 3.0, 0.1
        slider.toolTip = _("In standard deviations.")
        slider.connect("valueChanged(double)", lambda value: self._panel.reportErrors(self._setWeight)(row, value))
        form.layout.addRow(self._labels[row], slider)
        return slider

    def _getMode(self, row: int) -> int:
        return int(self._firstModeBox.value) - 1 + row

    def update(self) -> None:
        """Fit the widgets to the selected model."""
        node = self._model = self._choices["model"]
        weights = self._getWeights()
        count = int(node.GetAttribute("LungFusion.Modes") or 0) if node else 0
        self.plotButton.enabled = self.surfaceButton.enabled = count > 0
        for row, (label, slider) in enumerate(zip(self._labels, self.sliders, strict=True)):
            label.text = _("Mode {number}:").format(number=self._getMode(row) + 1)
            slider.enabled = self._getMode(row) < count
            wasBlocked = slider.blockSignals(True)
            slider.value = weights.get(self._getMode(row), 0.0)
            slider.blockSignals(wasBlocked)

    def _getWeights(self) -> dict[int, float]:
        """Return the weights of the model's surface, by mode."""
        return dict(enumerate(map(float, ((self._model and self._model.GetAttribute(MODEL_WEIGHTS)) or "").split())))

    def _setWeight(self, row: int, value: float) -> None:
        weights = self._getWeights() | {self._getMode(row): value}
        self._panel.logic.showSurface(self._model, [weights.get(mode, 0.0) for mode in range(max(weights) + 1)])

    def _showMean(self) -> None:
        self._panel.logic.showSurface(self._model)
        self.update()

    def _showPlot(self) -> None:
        self._panel.logic.showPlot(self._model, self._choices["plot"], self._getMode(0) + 1)
