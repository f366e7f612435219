"""Run as a stock Slicer would, without numba: python -m extension.fresh_process SCENARIO HOME MODULE_DIRECTORY..."""

import importlib
import sys
from pathlib import Path

import numpy as np
import slicer

from standin import application
from standin.viewers import capture_view


def run_self_tests(modules, _home):
    for name, module in modules.items():
        getattr(module, f"{name}Widget")().enter()
        getattr(module, f"{name}Test")().runTest()


def reopen_registration(modules, home):
    """Open HOME/scene.mrb, print the panel's status, and use a result as in the Python console."""
    assert slicer.mrmlScene.ReadFromMRB(str(home / "scene.mrb"), True)
    for view in ("BeforeCoronal", "AfterSagittal"):
        assert np.asarray(capture_view(view)).std(axis=(0, 1)).min() > 20, view
    panel = modules["PFOFRegistration"].PFOFRegistrationWidget()
    print(panel.statusLabel.text)

    import SimpleITK as sitk

    from LungFusionLib.scene.inputs import readSegments, readVolume

    imported = panel.logic.register(panel.choices["fixed"], panel.choices["moving"])
    result, moving = imported.result, readVolume(panel.choices["moving"], "It").to_image()
    assert np.array_equal(sitk.GetArrayFromImage(result.warp(moving)), slicer.util.arrayFromVolume(imported.volume))
    point = moving.TransformIndexToPhysicalPoint([length // 2 for length in moving.GetSize()])
    np.testing.assert_allclose(result.inverse.TransformPoint(result.transform.TransformPoint(point)), point, atol=0.5)
    (lobe,) = readSegments(panel.choices["carried"], "It")
    (propagated,) = result.carry([lobe])
    assert propagated.volume_ml > lobe.volume_ml  # from exhale to inhale
    assert propagated.quality.figures["error_bound_mm"] > 0
    assert result.error_bound_mm.GetSize() == moving.GetSize()
    for path in (application.ROOT / "LungFusion").glob("lungreg/**/result.py"):  # unpacking a result imports it
        importlib.import_module(".".join(path.relative_to(application.ROOT / "LungFusion").with_suffix("").parts))


def main(scenario, home, *directories):
    # An editable install puts a checkout on the path, where it would win over the given directories.
    sys.path[:] = [p for p in sys.path if not Path(p, "LungFusionLib").is_dir()]
    sys.modules["numba"] = None  # importing it then raises ModuleNotFoundError
    application.start(home, directories)
    modules = {name: application.load_module(name) for name in application.MODULES}
    assert not {"lungreg", "SimpleITK"} & set(sys.modules)
    {"self-tests": run_self_tests, "reopen": reopen_registration}[scenario](modules, home)
    for name in (*modules, "lungreg", "LungFusionLib", "PFOFRegistrationLib"):
        assert set(Path(sys.modules[name].__file__).parents) & set(directories), name


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
