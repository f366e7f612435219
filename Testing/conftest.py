import os
import sys
from pathlib import Path

# Before numpy loads. pytest-xdist occupies every core, and BLAS threads that have none spin while they wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from support import ImagePair

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# One cache for this process, the command line and Slicer's worker, so that kernels compile once.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "numba"))

SWITCHES = {"real_data": "LUNGREG_DATA", "outside_program": "LUNGREG_PROGRAMS", "slicer": "LUNGREG_SLICER"}
EXTENSION_TESTS = Path(__file__).parent / "extension"
# These modules import Slicer's libraries, so they cannot even be collected without them.
collect_ignore = [] if SWITCHES["slicer"] in os.environ else [EXTENSION_TESTS.name]


def pytest_terminal_summary(terminalreporter):
    for marker, variable in SWITCHES.items():
        if variable not in os.environ:
            terminalreporter.write_line(f"Deselected: the {marker} tests, as {variable} is not set")


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.is_relative_to(EXTENSION_TESTS) or "application" in item.fixturenames:
            item.add_marker("slicer")
    for marker, variable in SWITCHES.items():
        if variable not in os.environ:
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture(scope="session")
def data():
    directory = Path(os.environ["LUNGREG_DATA"])
    assert (directory / "ct").is_dir(), f"LUNGREG_DATA={directory} is not the data directory"
    return directory


@pytest.fixture(scope="session")
def thorax():
    import lungreg

    return lungreg.Thorax(spacing_mm=3, breath_mm=25)


@pytest.fixture(scope="session")
def breath(thorax):
    """A simulated pair with true landmarks."""
    points = thorax.landmarks()
    return ImagePair(thorax.ct(0), thorax.ct(1), points, thorax.move(points, 1))


@pytest.fixture(scope="session")
def registered(breath):
    import lungreg

    return lungreg.register(breath.fixed, breath.moving)


@pytest.fixture(scope="session")
def study(thorax):
    """Simulated V/Q SPECT with a cold right upper lobe."""
    from lungreg.phantom.study import simulate_example_study

    return simulate_example_study(thorax)


@pytest.fixture(scope="session")
def fused(study):
    import lungreg

    return lungreg.fuse(study.ct, study.lobes, ventilation=study.ventilation, perfusion=study.perfusion)


@pytest.fixture(scope="session")
def people():
    """The lobes of seven simulated people, as label maps."""
    from lungreg.core.structures.structure import build_label_map, compute_common_grid
    from lungreg.phantom.thorax import simulate_example_lungs

    return [
        build_label_map(lobes, range(1, 6), compute_common_grid(lobes)).pad(4).to_image()
        for lobes in simulate_example_lungs(7)
    ]


@pytest.fixture(scope="session")
def people_model(people):
    import lungreg

    return lungreg.train_model(people[1:], variance=1)


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    from examples import write_examples

    return write_examples(tmp_path_factory.mktemp("examples"))


@pytest.fixture(scope="session")
def application(tmp_path_factory):
    from standin import application

    application.start(tmp_path_factory.mktemp("slicer é"))
    return application


@pytest.fixture
def scene(application, monkeypatch):
    """An empty scene. Afterwards no slot may have raised, and no temporary file may be left."""
    import slicer

    raised = []
    monkeypatch.setattr(sys, "excepthook", lambda *error: raised.append(error))
    yield slicer.mrmlScene
    slicer.mrmlScene.Clear()
    assert not raised
    assert not os.listdir(slicer.app.temporaryPath)


@pytest.fixture
def open_panel(application, scene):
    from PyQt5 import sip

    panels = []

    def make(name):
        panels.append(getattr(application.load_module(name), f"{name}Widget")())
        panels[-1].parent.resize(470, 300)
        panels[-1].enter()
        return panels[-1]

    yield make
    for panel in panels:
        panel.cleanup()
        panel.parent.close()
        sip.delete(panel.parent)
