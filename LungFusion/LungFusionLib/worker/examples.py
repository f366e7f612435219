"""Simulations that the worker runs for the panels' Load example."""

from typing import Any

from lungreg.core.grid import Array
from lungreg.core.progress import ProgressCallback
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.phantom.anatomy import Organ
from lungreg.phantom.study import simulate_example_study
from lungreg.phantom.thorax import Thorax, extract_lobe_structures, simulate_example_lungs

_BREATH_DEPTHS = (0.0, 0.3, 0.75, 1.0, 0.7, 0.25)


def simulateStudy(spacingMm: float, progress: ProgressCallback) -> tuple[Any, ...]:
    """Return the CT and SPECT volumes by name, the lobes, and the true percentages by tracer and lobe."""
    progress(0.0, "Simulating a thorax")
    study = simulate_example_study(Thorax(spacing_mm=spacingMm, fissures=True), progress)
    images = {name: Volume.from_image(getattr(study, name)) for name in ("ct", "ventilation", "perfusion")}
    return images, extract_lobe_structures(Volume.from_image(study.lobes)), study.true_percent


def simulatePair(spacingMm: float, progress: ProgressCallback) -> dict[str, tuple[Volume, Array]]:
    """Return the CT and its landmarks (LPS mm) at inhale and exhale."""
    progress(0.0, "Simulating a thorax")
    thorax = Thorax(spacing_mm=spacingMm)
    points = thorax.landmarks(count=40)
    return {
        name: (Volume.from_image(thorax.ct(phase)), thorax.move(points, phase))
        for name, phase in (("inhale", 0.0), ("exhale", 1.0))
    }


def simulateSeries(spacingMm: float, progress: ProgressCallback) -> tuple[list[Volume], Structure]:
    """Return the phases of one breathing cycle from inhale, and the tumour in the first."""
    thorax, phases = Thorax(spacing_mm=spacingMm), []
    for index, depth in enumerate(_BREATH_DEPTHS):
        progress(index / len(_BREATH_DEPTHS), "Simulating a breath")
        phases.append(Volume.from_image(thorax.ct(depth, seed=index)))
    organs = Volume.from_image(thorax.organs())
    return phases, Structure.from_mask("GTV", organs.with_values(organs.array == Organ.TUMOUR), (0.95, 0.2, 0.2))


def simulateLungs(count: int, isRotated: bool, progress: ProgressCallback) -> list[list[Structure]]:
    """Return the lobes of `count` people."""
    progress(0.0, "Simulating lungs")
    return simulate_example_lungs(count, turned=isRotated)
