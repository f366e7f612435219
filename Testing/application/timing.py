"""Times each panel from Apply to the picture, and each logic. The benchmark's `waiting` starts it."""

import json
import time
from pathlib import Path

import numpy as np
import qt
import slicer
from user import CONFIG, User, process_events

INPUT_DIRECTORY = Path(CONFIG["inputs"])


class Waiting(User):
    def measure_task(self, task, logic):
        """The longest freeze is the longest time in which a timer could not fire."""
        ticks, timer = [time.perf_counter()], qt.QTimer()
        timer.connect("timeout()", lambda: ticks.append(time.perf_counter()))
        timer.start(10)
        self.panel.applyButton.click()
        process_events(1800, lambda: self.panel.job is None)
        slicer.util.forceRenderAllViews()
        ticks.append(time.perf_counter())
        timer.stop()
        assert self.panel.resultTable, self.panel.statusLabel.text
        self.save_screenshot(f"{INPUT_DIRECTORY.name}-{task}")
        for browser in slicer.util.getNodesByClass("vtkMRMLSequenceBrowserNode"):
            browser.SetPlaybackActive(False)  # drawing the phases would take a core
        started = time.perf_counter()
        logic(show=False)
        self.times[task] = time.perf_counter() - started, ticks[-1] - ticks[0], np.diff(ticks).max()

    def select_inputs(self, module, task, **nodes):
        self.open(module).choices.store(task=task, **nodes)
        process_events()
        return self.panel.logic

    def test_every_task(self):
        self.times = {}
        for _ in self.iter_tasks(INPUT_DIRECTORY.with_name("small")):  # loads the kernels and makes the views
            self.press(self.panel.applyButton)
        for task, logic in self.iter_tasks(INPUT_DIRECTORY):
            self.measure_task(task, logic)
        (INPUT_DIRECTORY / "slicer.json").write_text(json.dumps(self.times))

    def iter_tasks(self, directory):
        """Each task's name and its logic's call, once its inputs are chosen in its panel."""
        slicer.mrmlScene.Clear()
        volume = {
            name: slicer.util.loadVolume(str(directory / f"{name}.nrrd"))
            for name in ("inhale", "middle", "exhale", "ventilation", "perfusion", "dose")
        }
        inhale, _, exhale = phases = [*volume.values()][:3]
        first, _, last = lobes = [
            slicer.util.loadSegmentation(str(directory / f"{name}lobes.nrrd")) for name in ("", "middle_", "exhale_")
        ]
        logic = self.select_inputs("PFOFRegistration", "register", fixed=inhale, moving=exhale)
        yield "register", lambda **options: logic.register(inhale, exhale, **options)
        contours = {"fixedStructures": first, "movingStructures": last}
        self.select_inputs("PFOFRegistration", "evaluate", **contours)
        pair = self.panel.choices["transform"], inhale, exhale
        yield "evaluate", lambda **options: logic.evaluate(*pair, **contours, **options)
        self.select_inputs("PFOFRegistration", "dose", courses=[volume["dose"]], dosedStructures=first)
        yield "dose", lambda **options: logic.dose(volume["dose"], first, **options)
        shapes = self.select_inputs("ShapeSimilarity", "align", targetNode=first, sourceNode=last)
        yield "align", lambda **options: shapes.align(first, last, **options)
        training = self.select_inputs("SDMTraining", "train", subjects=lobes)
        yield "train", lambda **options: training.train(lobes, **options)
        inputs = {"ct": inhale, "lobes": first} | {k: volume[k] for k in ("ventilation", "perfusion")}
        fusion = self.select_inputs("LungFusion", "fuse", **inputs)
        yield "fuse", lambda **options: fusion.fuse(**inputs, **options)
        self.select_inputs("PFOFRegistration", "track", phases=phases, structures=first)
        yield "track", lambda **options: logic.track(phases, structures=first, **options)
