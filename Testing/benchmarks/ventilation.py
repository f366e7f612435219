"""CT ventilation on the phantom, sorted as a scanner sorts a 4D CT, and on POPI."""

import numpy as np
from scipy.stats import spearmanr

import lungreg
from lungreg.core.volume import Volume
from support import get_array, measure_banding
from ventilation_samples import SlabDefect

from .harness import print_table

# Slab in mm, the spread of the breaths' depths, seed, and which of ten phases are used.
SORTINGS = [
    (10, 0.2, 11, slice(None)),
    (20, 0.2, 12, slice(None)),
    (40, 0.2, 13, slice(None)),
    (20, 0.35, 14, slice(None)),
    (20, 0.3, 21, slice(None)),
    (20, 0.2, 12, slice(None, None, 5)),
]


def compare_with_truth(title, thorax, phases):
    series = lungreg.track(phases)
    ventilation = Volume.from_image(series.ventilation())
    inside = ventilation.array != 0
    measured, true = ventilation.array[inside], thorax.ventilation(ventilation.grid.get_points(inside))
    unreliable_percent = 100 * float(np.mean(get_array(series.unreliable_ventilation())[inside]))
    correlation = float(spearmanr(measured, true).statistic)
    return title, correlation, float(measured.mean() / true.mean()), "", unreliable_percent


def run(data, _programs):
    thorax = lungreg.Thorax(spacing_mm=3)
    rows = [compare_with_truth("A pair without artefacts", thorax, [thorax.ct(0), thorax.ct(1)])]
    for slab_mm, spread, seed, selection in SORTINGS:
        phases = thorax.sorted_series(irregularity=spread, slab_mm=slab_mm, seed=seed)[selection]
        title = f"{len(phases)} phases, {slab_mm} mm slabs, depth ± {spread:.0%}"
        rows.append(compare_with_truth(title, thorax, phases))
    series = lungreg.track(sorted((data / "ct/popi_4d").glob("phase_?0.nrrd")), reference=1)
    band = float(measure_banding(get_array(series.ventilation())))
    rows.append(("POPI", "", "", band, series.ventilation_map.unreliable_percent))
    columns = ["", "Rank correlation", "Mean over true mean", "Band", "Marked, %"]
    print_table("CT ventilation", columns, rows)
    defect_rows = []
    for title, file in (("POPI", "ct/changed/plan.nrrd"), ("LIDC-IDRI-0001", "spect/real_ct/ct.nrrd")):
        for is_bilateral in (False, True):
            defect = SlabDefect(lungreg.read_image(data / file), is_bilateral=is_bilateral)
            ventilation = lungreg.track([defect.simulate_phase(0), defect.simulate_phase(1)]).ventilation()
            name = f"{title}, {'both lungs' if is_bilateral else 'right lung'}"
            defect_rows.append((name, *defect.measure_regions(Volume.from_image(ventilation))))
    print_table("A simulated defect on a real CT", ["", "Right slab", "Left slab", "Elsewhere"], defect_rows)
