"""Seeded sequences of user actions. After each, the panel shows what the core computes afresh, or says it is stale."""

import functools
import random

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import lungreg
from extension import nodes
from support import get_array, make_image_like, wait_for_job

STEP_COUNT = 30
SHIFTS_MM = (0, 12, -18)  # along the S axis; 0 means no parent transform
CANDIDATES = {  # by task: the names of the nodes that each row may select
    "dose": {"courses": ("dose 0", "dose 1"), "dosedStructures": ("contours 0", "contours 1"), "ct": (None, "CT 0")},
    "register": {"fixed": ("CT 0",), "moving": ("CT 1", "CT 2")},
}


@functools.cache
def make_images():
    thorax = lungreg.Thorax(spacing_mm=8)
    images = {f"CT {index}": thorax.ct(index / 2) for index in range(3)}
    shape = get_array(images["CT 0"]).shape
    for index in range(2):
        ramp = np.linspace(2, 20 + 10 * index, shape[0], dtype=np.float32)[:, None, None]
        images[f"dose {index}"] = make_image_like(images["CT 0"], np.broadcast_to(ramp, shape).copy())
        images[f"contours {index}"] = thorax.organs(index) == 4
    return images


def build_image(name, shift_mm, factor):
    """The node `name` as it lies in the world, computed without Slicer."""
    image = sitk.Image(make_images()[name]) if factor == 1 else make_images()[name] * float(factor)
    image.SetOrigin(np.add(image.GetOrigin(), (0, 0, shift_mm)).tolist())
    return image


@functools.cache
def compute_expected_figure(task, states):
    """The first of the panel's figures, by the core alone. `states` has the arguments of `build_image` for each row."""
    first, second = (build_image(*state) for state in states[:2])
    if task == "dose":
        return lungreg.dose_statistics(first, {"RML": second})["RML"].mean_gy
    return lungreg.register(first, second, method="rigid").set_up.shift_mm[2]


class User:
    """Acts on the panel, and keeps an independent record of the scene."""

    def __init__(self, panel, seed, directory):
        self.panel, self.rng, self.directory = panel, random.Random(seed), directory
        self.shifts, self.factors = dict.fromkeys(make_images(), 0), dict.fromkeys(make_images(), 1)
        self.task, self.selections = "dose", {}
        self.runs, self.shown_run = {}, None  # by name: the task and the states of its inputs
        for name, image in make_images().items():
            nodes.add_segmentation(image, name, ["RML"]) if "contours" in name else nodes.add_volume(image, name)
        for shift_mm in SHIFTS_MM[1:]:
            nodes.add_transform(sitk.TranslationTransform(3, (0, 0, -shift_mm))).SetName(f"shift {shift_mm}")
        panel.choices.store(task=self.task, method="rigid")
        for key, names in (CANDIDATES["dose"] | CANDIDATES["register"]).items():
            self.select_node(key, names[0])

    def select_node(self, key, name):
        self.selections[key], node = name, name and slicer.mrmlScene.GetFirstNodeByName(name)
        if key == "courses":
            self.panel.choices.store(courses=[node])
        else:
            self.panel.choices.widgets[key].setCurrentNode(node)

    def get_states(self):
        names = map(self.selections.get, CANDIDATES[self.task])
        return tuple((name, self.shifts[name], self.factors[name]) for name in names if name)

    def choose_input(self):
        key = self.rng.choice(list(CANDIDATES[self.task]))
        self.select_node(key, self.rng.choice(CANDIDATES[self.task][key]))

    def switch_task(self):
        self.task = "dose" if self.task == "register" else "register"
        self.panel.choices.widgets["task"].currentIndex = list(self.panel.taskTitles).index(self.task)

    def transform_input(self):
        name = self.rng.choice(self.get_states())[0]
        self.shifts[name] = 0 if self.shifts[name] else self.rng.choice(SHIFTS_MM[1:])
        parent = slicer.mrmlScene.GetFirstNodeByName(f"shift {self.shifts[name]}")
        slicer.mrmlScene.GetFirstNodeByName(name).SetAndObserveTransformNodeID(parent and parent.GetID())

    def edit_dose(self):
        node = slicer.mrmlScene.GetFirstNodeByName(name := self.selections["courses"])
        self.factors[name] = 3 - self.factors[name]
        slicer.util.updateVolumeFromArray(node, get_array(make_images()[name]) * self.factors[name])

    def apply_task(self):
        states, previous = self.get_states(), self.panel.imported
        self.panel.applyButton.click()
        wait_for_job(self.panel)
        ct_shift_mm = states[2][1] if len(states) == 3 else 0
        if ct_shift_mm and any(state[1] != ct_shift_mm for state in states):
            assert "is under the transform" in self.panel.statusLabel.text
        else:
            assert self.panel.imported is not previous, self.panel.statusLabel.text
            self.shown_run = self.panel.resultView.runBox.currentText
            self.runs[self.shown_run] = self.task, states

    def select_run(self):
        if self.runs:
            self.shown_run, box = self.rng.choice(list(self.runs)), self.panel.resultView.runBox
            box.setCurrentText(self.shown_run)
            box.activated.emit(box.currentIndex)
            self.task, states = self.runs[self.shown_run]
            self.selections |= dict(zip(CANDIDATES[self.task], [*(state[0] for state in states), None], strict=False))

    def reopen_scene(self):
        nodes.save_and_reload(self.directory)

    def check_panel(self):
        from LungFusionLib.runs import Run

        slicer.app.processEvents()
        is_current = self.runs.get(self.shown_run) == (self.task, self.get_states())
        assert self.panel.task == self.task
        assert self.panel.resultView.figures.visible == is_current
        if is_current:
            figure = Run(self.panel.resultTable).figures[0 if self.task == "dose" else 2][1]
            assert f"<b>{figure}</b>" in self.panel.resultView.figures.text
            assert float(figure) == pytest.approx(compute_expected_figure(self.task, self.get_states()), abs=0.06)
        else:
            assert not self.panel.statusLabel.text.startswith(("Good.", "Check."))


@pytest.mark.parametrize("seed", [1, 2])
def test_the_panel_shows_a_fresh_runs_figures_or_none(open_panel, tmp_path, seed):
    user = User(open_panel("PFOFRegistration"), seed, tmp_path)
    actions = {"apply_task": 4, "choose_input": 3, "transform_input": 3, "select_run": 2}
    actions |= {"switch_task": 1, "edit_dose": 1, "reopen_scene": 1}
    deck = [name for name, count in actions.items() for _ in range(count)] * (STEP_COUNT // sum(actions.values()))
    user.rng.shuffle(deck)
    for action in deck:
        print(action, user.task, user.get_states())  # shown on a failure
        getattr(user, action)()
        user.check_panel()
    assert len(user.runs) > 2
