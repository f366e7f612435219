"""What release 0.1.0 stored loads without loss."""

import numpy as np
import pytest

import lungreg

pytestmark = pytest.mark.real_data


def test_a_released_model_file_is_saved_unchanged(data, tmp_path):
    file = data.parent / "released/people_model.npz"
    lungreg.load_model(file).save(tmp_path / "again.npz")
    stored, saved = np.load(file), np.load(tmp_path / "again.npz")
    assert stored.keys() == saved.keys()
    for name in stored:
        assert np.array_equal(stored[name], saved[name]), name


def test_a_released_scene_loads_with_its_model(data, scene, open_panel):
    import slicer

    assert scene.ReadFromMRB(str(data.parent / "released/model_scene.mrb"), True)
    panel, node = open_panel("SDMTraining"), slicer.util.getNode("People model")
    model = panel.logic.model(node)
    assert (model.kind, len(model.subjects)) == ("people", 8)
    people = slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
    assert [person.GetSegmentation().GetNumberOfSegments() for person in people] == [5] * 8
    assert panel.logic.register(people[0], people[1], node).quality.ok
