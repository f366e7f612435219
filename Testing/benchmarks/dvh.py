"""DVH statistics of analytic solids in linear dose gradients, from RTSTRUCT and RTDOSE files.

The design follows Nelms et al., Med Phys 42 (2015) 4435; the files are generated here. The
reference is the smooth solid, with its end contours extended by half a slice.
"""

import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import lungreg
from dicom_samples import write_dose, write_structure_set
from lungreg.core.grid import Grid, build_affine
from lungreg.core.volume import Volume

from .harness import print_table

RADIUS_MM = 12.0  # every solid is 24 mm wide and long
CENTRE_MM = np.array([0.0, -6.0, 6.0])
CENTRE_DOSE_GY = 16.0  # the gradient is 1 Gy/mm
TOLERANCE_PERCENT = 3.0
SHAPES = ("sphere", "cylinder", "cone", "rotated cylinder", "rotated cone")
METRICS = ("volume", "Dmin", "Dmax", "Dmean", "D99", "D95", "D5", "D1", "D0.03cc")
ANTERIOR_POSTERIOR, SUPERIOR_INFERIOR = 1, 2
_QUADRATURE_COUNT = 20_000


@dataclass(frozen=True)
class DvhCase:
    shape: str  # the axis of a rotated solid is along y; a cone's apex is at its negative end
    contour_spacing_mm: float
    dose_spacing_mm: float
    gradient_axis: int
    grid_shift: tuple[float, float, float] = (0, 0, 0)  # in dose voxels
    gradient_sign: int = 1
    tip_width_mm: float = 0.1  # of the contour in a plane that only touches the solid


def list_cases(**options):
    """100 cases: 40 with fine contours, 30 with contours at the dose's spacing, 30 shifted."""
    spacings = [(0.2, mm, (0, 0, 0)) for mm in (0.4, 1, 2, 3)]
    spacings += [(mm, mm, (0, 0, 0)) for mm in (1, 2, 3)]
    spacings += [(3, 3, shift) for shift in ((0.5, 0, 0), (0, 0, 0.5), (0.5, 0.5, 0.5))]
    axes = ANTERIOR_POSTERIOR, SUPERIOR_INFERIOR
    return [
        DvhCase(shape, contour_mm, dose_mm, axis, shift, **options)
        for (contour_mm, dose_mm, shift), axis, shape in itertools.product(spacings, axes, SHAPES)
    ]


def compute_half_widths(shape, y, z):
    """The solid is |x| <= this, for y and z within the radius. All in mm from the centre."""
    squares = {
        "sphere": RADIUS_MM**2 - y**2 - z**2,
        "cylinder": RADIUS_MM**2 - y**2 + 0 * z,
        "cone": ((z + RADIUS_MM) / 2) ** 2 - y**2,
        "rotated cylinder": RADIUS_MM**2 - z**2 + 0 * y,
        "rotated cone": ((y + RADIUS_MM) / 2) ** 2 - z**2,
    }
    return np.sqrt(squares[shape].clip(0))


def create_contour(shape, z, tip_width_mm):
    """The section (n, 3) at `z`, in mm from the centre."""
    if shape.startswith("rotated"):
        first_y = 2 * abs(z) - RADIUS_MM if shape == "rotated cone" else -RADIUS_MM
        first_y = min(first_y, RADIUS_MM - tip_width_mm)
        y = first_y + (RADIUS_MM - first_y) * np.linspace(0, 1, 40) ** 2
        x = np.maximum(compute_half_widths(shape, y, z), tip_width_mm / 2)
        x, y = np.r_[x, -x[::-1]], np.r_[y, y[::-1]]
    else:
        radius = max(compute_half_widths(shape, np.zeros(1), z)[0], tip_width_mm / 2)
        angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
        x, y = radius * np.cos(angles), radius * np.sin(angles)
    return np.column_stack([x, y, np.full(len(x), z)])


def compute_section_areas(shape, axis, positions):
    """In mm², of the sections normal to `axis`, in closed form."""
    chords = 2 * np.sqrt(RADIUS_MM**2 - positions**2)
    if shape == "sphere":
        return np.pi * chords**2 / 4
    is_axial = (axis == ANTERIOR_POSTERIOR) == shape.startswith("rotated")
    if shape.endswith("cylinder"):
        return np.full(len(positions), np.pi * RADIUS_MM**2) if is_axial else 2 * RADIUS_MM * chords
    if is_axial:
        return np.pi * ((positions + RADIUS_MM) / 2) ** 2
    return RADIUS_MM * chords - 2 * positions**2 * np.arccosh(RADIUS_MM / np.abs(positions))


def compute_reference(case):
    """The values of `METRICS`, in mL and Gy. The caps of tip contours have negligible volume."""
    cap_mm = case.contour_spacing_mm / 2
    cap_signs = {"cylinder": (-1, 1), "cone": (1,)}.get(case.shape, ())
    edges = np.linspace(-RADIUS_MM, RADIUS_MM, _QUADRATURE_COUNT + 1)
    positions = (edges[1:] + edges[:-1]) / 2
    areas = compute_section_areas(case.shape, case.gradient_axis, positions)
    if case.gradient_axis == ANTERIOR_POSTERIOR:
        areas += len(cap_signs) * cap_mm * 2 * np.sqrt(RADIUS_MM**2 - positions**2)
    else:
        edges = np.r_[-RADIUS_MM - cap_mm, edges, RADIUS_MM + cap_mm]
        bottom, top = (np.pi * RADIUS_MM**2 * (sign in cap_signs) for sign in (-1, 1))
        areas = np.r_[bottom, areas, top]
    # By descending dose.
    volumes = (areas * np.diff(edges) / 1000)[:: -case.gradient_sign]
    doses = (CENTRE_DOSE_GY + case.gradient_sign * edges)[:: -case.gradient_sign]
    cumulative = np.r_[0, np.cumsum(volumes)]
    mean = np.average((doses[1:] + doses[:-1]) / 2, weights=volumes)
    levels = np.r_[np.array([0.99, 0.95, 0.05, 0.01]) * cumulative[-1], 0.03]
    return np.r_[cumulative[-1], doses[-1], doses[0], mean, np.interp(levels, cumulative, doses)]


def write_case(case, directory):
    """Returns the paths of the RTDOSE and the RTSTRUCT."""
    plane_count = round(2 * RADIUS_MM / case.contour_spacing_mm) + 1
    heights = np.linspace(-RADIUS_MM, RADIUS_MM, plane_count)
    contours = [CENTRE_MM + create_contour(case.shape, z, case.tip_width_mm) for z in heights]
    half_size = int(np.ceil((RADIUS_MM + 2) / case.dose_spacing_mm)) + 1
    origin = CENTRE_MM + (np.array(case.grid_shift) - half_size) * case.dose_spacing_mm
    grid = Grid((2 * half_size + 1,) * 3, build_affine(np.eye(3) * case.dose_spacing_mm, origin))
    offsets = (grid.get_points() - CENTRE_MM)[..., case.gradient_axis]
    milligray = np.rint(1000 * (CENTRE_DOSE_GY + case.gradient_sign * offsets)).clip(0)
    return (
        write_dose(directory / "dose.dcm", Volume(milligray, grid).to_image()),
        write_structure_set(directory / "structures.dcm", {"Solid": contours}),
    )


def measure_errors(case, directory):
    """The error of each of `METRICS`, in percent of its reference value."""
    statistics = lungreg.dose_statistics(*write_case(case, directory))["Solid"]
    measured = np.array([statistics.volume_ml, *(statistics[name] for name in METRICS[1:])])
    return 100 * (measured / compute_reference(case) - 1)


def run(data, programs):
    for sign, direction in ((1, "rises"), (-1, "falls")):
        with tempfile.TemporaryDirectory() as directory:
            cases = list_cases(gradient_sign=sign)
            errors = np.array([measure_errors(case, Path(directory)) for case in cases])
        groups = [*zip(METRICS, errors.T, strict=True), ("All", errors.ravel())]
        print_table(
            f"Analytic DVHs: the dose {direction} towards posterior or superior",
            ["Statistic", "Values", "Beyond 3%", "Lowest error, %", "Highest error, %"],
            ((name, e.size, int((np.abs(e) > TOLERANCE_PERCENT).sum()), e.min(), e.max()) for name, e in groups),
        )
