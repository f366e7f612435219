"""The reference phase and the frames of reference on real phases."""

import numpy as np
import pytest

import lungreg
from lungreg.core.grid import build_affine
from lungreg.core.progress import SILENT
from lungreg.core.volume import Volume
from lungreg.io.inputs import load_structures
from lungreg.motion.reference import select_reference

pytestmark = pytest.mark.real_data


def test_the_phase_of_real_lungs_is_identified(data):
    files = sorted((data / "ct/popi_4d").glob("phase_?0.nrrd"))
    lungs = lungreg.segment_lungs(files[5])
    phases, contours = lungreg.read_phases(files), load_structures(lungs, "The lungs")
    selected = select_reference(phases, None, range(10), contours, None, SILENT)
    assert (selected.index, selected.source) == (5, "images")


def test_real_phases_in_different_frames_give_the_landmarks_motion(data):
    directory = data / "ct/popi_4d"
    inhale, exhale = (lungreg.read_image(directory / f"phase_{n}.nrrd") for n in (10, 60))
    start, end = (lungreg.read_landmarks(directory / f"phase_{n}_landmarks.csv") for n in (10, 60))
    shifted = Volume.from_image(exhale).transform(build_affine(np.eye(3), (30, 0, 40))).to_image()
    result = lungreg.track([inhale, shifted], points=start, reference=0)
    assert result.quality.ok, result.quality
    tracked = np.array([path[1] for path in result.paths.paths.values()])
    assert np.linalg.norm(tracked - end, axis=1).mean() < 2
