"""The extension's view layouts. They are registered at startup, since a saved scene may refer to one."""

from itertools import product
from typing import Any

import slicer

from .jobs import iterWithEvents

COMPARISON_PLANES = ("Coronal", "Sagittal")  # both contain the direction of respiratory motion
_COLUMN_COLOURS = {"Before": "#d9a441", "After": "#6eb04b", "Error": "#d96a5b"}
_FIRST_ID = 58640  # arbitrary, but unused by other extensions


def _buildView(kind: str, tag: str, **properties: str) -> str:
    xml = "".join(f'<property name="{name}" action="default">{value}</property>' for name, value in properties.items())
    return f'<view class="vtkMRML{kind}Node" singletontag="{tag}">{xml}</view>'


def _buildSliceView(tag: str, plane: str, label: str, colour: str, **properties: str) -> str:
    return _buildView("Slice", tag, orientation=plane, viewlabel=label, viewcolor=colour, **properties)


def _buildBox(direction: str, *parts: str, sizes: tuple[int, ...] = ()) -> str:
    attributes = [f' splitSize="{size}"' for size in sizes] or [""] * len(parts)
    items = "".join(f"<item{attribute}>{part}</item>" for attribute, part in zip(attributes, parts, strict=True))
    return f'<layout type="{direction}" split="{str(bool(sizes)).lower()}">{items}</layout>'


def _buildComparisonGrid(*columns: str) -> str:
    rows = [
        [
            _buildSliceView(name + plane, plane, name, _COLUMN_COLOURS[name], viewgroup=str(_FIRST_ID))
            for name in columns
        ]
        for plane in COMPARISON_PLANES
    ]
    return _buildBox("vertical", *(_buildBox("horizontal", *row) for row in rows))


def _buildLayouts() -> dict[str, str]:
    red = _buildSliceView("Red", "Axial", "R", "#F34A33")
    green = _buildSliceView("Green", "Coronal", "G", "#6EB04B")
    yellow = _buildSliceView("Yellow", "Sagittal", "Y", "#EDD54C")
    threeD = _buildView("View", "1", viewlabel="1")
    table = _buildView("TableView", "TableView1", viewlabel="T")
    plot = _buildView("PlotView", "PlotView1", viewlabel="P")
    slices = _buildBox("vertical", green, _buildBox("horizontal", red, yellow))
    fourUp = _buildBox("horizontal", slices, threeD, sizes=(580, 420))
    return {  # append only: a layout's ID, which saved scenes store, follows from its index
        "anatomy": _buildBox("vertical", fourUp, table, sizes=(630, 370)),
        "motion": _buildBox("vertical", fourUp, _buildBox("horizontal", table, plot), sizes=(620, 380)),
        "overlay": _buildBox("horizontal", _buildComparisonGrid("Before", "After"), table, sizes=(700, 300)),
        "overlay_error": _buildBox("vertical", _buildComparisonGrid(*_COLUMN_COLOURS), table, sizes=(730, 270)),
        "shapes": _buildBox("horizontal", threeD, table, sizes=(600, 400)),
        "model": _buildBox("horizontal", threeD, _buildBox("vertical", plot, table), sizes=(500, 500)),
        "table": _buildBox("vertical", table),
        "plot": _buildBox("vertical", plot, table, sizes=(600, 400)),
        "slices": _buildBox("vertical", _buildBox("horizontal", red, green, yellow), table, sizes=(600, 400)),
        "dose": _buildBox(
            "vertical",
            _buildBox("horizontal", red, green, yellow),
            _buildBox("horizontal", table, plot),
            sizes=(500, 500),
        ),
    }


def registerLayouts() -> Any:
    """Add the layouts to the layout node and return it; None with --no-main-window."""
    manager = slicer.app.layoutManager()
    if node := manager and manager.layoutLogic().GetLayoutNode():
        for layoutId, description in enumerate(_buildLayouts().values(), _FIRST_ID):
            if not node.IsLayoutDescription(layoutId):
                node.AddLayoutDescription(layoutId, description)
    return node


def _addComparisonViews() -> None:
    """Add the slice nodes one by one: a layout would add them at once, and block the GUI for a second."""
    scene = slicer.mrmlScene
    for (column, colour), plane in iterWithEvents(product(_COLUMN_COLOURS.items(), COMPARISON_PLANES)):
        if scene.GetSingletonNode(column + plane, "vtkMRMLSliceNode") is None:
            view = scene.CreateNodeByClass("vtkMRMLSliceNode")
            view.UnRegister(None)
            view.SetName(column + plane)
            view.SetLayoutName(column + plane)
            view.SetLayoutLabel(column)
            view.SetLayoutColor([level / 255 for level in bytes.fromhex(colour[1:])])
            view.SetViewGroup(_FIRST_ID)
            view.SetDefaultOrientation(plane)
            view.SetOrientation(plane)
            scene.AddNode(view)


def getLayout() -> str | None:
    """Return the key of the current layout; None if it is not one of the extension's."""
    node = registerLayouts()
    return dict(enumerate(_buildLayouts(), _FIRST_ID)).get(node and node.GetViewArrangement())


def setLayout(key: str) -> None:
    """Switch to one of the extension's layouts, or with "default" to Slicer's Four-Up."""
    if node := registerLayouts():
        if key in ("overlay", "overlay_error"):
            _addComparisonViews()
        isDefault = key == "default"
        node.SetViewArrangement(node.SlicerLayoutFourUpView if isDefault else _FIRST_ID + [*_buildLayouts()].index(key))
