"""How often the phase of contours that name none is found, asked for, or wrong."""

import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from scipy import ndimage

import lungreg
from lungreg.core.grid import Grid, build_affine
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.motion.reference import EQUIVALENT_MM, fit_edges, rank_candidates

from .harness import print_table

PHASE_COUNT = 10
CYCLE = np.arange(PHASE_COUNT) / PHASE_COUNT
DEPTHS = np.sin(np.pi * CYCLE) ** 2
OUTCOMES = ("found", "equivalent", "asked", "wrong")
# By name: the margin, the RMS of a smooth random error, and a shift of the whole contour, in mm.
CONTOURS = {
    "Exact": (0, 0, 0),
    "Margin of 5 mm": (5, 0, 0),
    "Drawing error of 1 mm": (0, 1, 0),
    "Margin of 3 mm, error of 2 mm": (3, 2, 0),
    "Shifted by 2 mm": (0, 0.5, 2),
}


def paint_lesion(image, centre, radii_mm, lesion_hu):
    """A copy of the volume with an ellipsoid, partial volumes included."""
    painted = image.with_values(image.array.astype(np.float32))
    part = painted.crop_to_points(centre + np.outer((-1.5, 1.5), radii_mm + 3))
    distances = (np.linalg.norm((part.grid.get_points() - centre) / radii_mm, axis=-1) - 1) * min(radii_mm)
    fraction = np.clip(0.5 - distances / image.grid.spacing.mean(), 0, 1)
    part.array[:] += fraction * (np.maximum(part.array, lesion_hu) - part.array)
    return painted


def draw_contour(centre, radii_mm, random, margin_mm=0, error_mm=0, shift_mm=0):
    grid = Grid.from_centre((np.add(radii_mm, margin_mm + 10) * 2).round(), np.eye(3), centre)
    direction = random.normal(size=3)
    offsets = grid.get_points() - centre - shift_mm * direction / np.linalg.norm(direction)
    noise = ndimage.gaussian_filter(random.normal(size=grid.shape), 5, mode="wrap")
    radii = radii_mm + margin_mm + (error_mm * (noise - noise.mean()) / noise.std())[..., None]
    return Structure.from_mask("GTV", Volume(np.linalg.norm(offsets / radii.clip(1), axis=-1) < 1, grid))


def classify(phases, contours, path, true_index):
    """The outcome, and the distance in mm between the lesion in the selected and the true phase.

    The lesion's true `path` stands in for the registrations by which `track` compares candidates.
    """
    candidates = rank_candidates(range(len(phases)), fit_edges(contours, phases))
    if not candidates:
        return "asked", 0.0
    index = candidates[0]
    if np.linalg.norm(path[candidates] - path[index], axis=1).max() > EQUIVALENT_MM:
        return "asked", 0.0
    error_mm = float(np.linalg.norm(path[index] - path[true_index]))
    if index == true_index:
        return "found", 0.0
    return "equivalent" if error_mm <= EQUIVALENT_MM else "wrong", error_mm


def generate_phantom_cases(count, seed):
    """Lesions of 8 to 50 mm, solid or ground-glass, with hysteresis and noise of 10 to 60 HU."""
    random = np.random.default_rng(seed)
    for breath_mm in (6, 15, 30):
        thorax = lungreg.Thorax(spacing_mm=3, breath_mm=breath_mm, seed=seed)
        frames = {d: Volume.from_image(thorax.ct(d, noise_hu=0)) for d in set(DEPTHS.round(6).tolist())}
        for start in thorax.landmarks(count=3 * count)[random.permutation(3 * count)[:count]]:
            path = np.array([thorax.move(start[None], depth)[0] for depth in DEPTHS])
            hysteresis = random.choice([0, 0.15]) * np.ptp(path[:, 2])
            path[:, 1] += hysteresis * np.sin(2 * np.pi * CYCLE)
            radii = random.choice([5, 8, 12, 20]) * random.uniform(0.8, 1.25, 3)
            lesion_hu, noise_hu = random.choice([30, 30, -500]), random.choice([10, 30, 60])
            images = [
                paint_lesion(frames[depth], centre, radii, lesion_hu)
                for depth, centre in zip(DEPTHS.round(6).tolist(), path, strict=True)
            ]
            for image in images:
                image.array[:] += noise_hu * random.standard_normal(image.grid.shape, np.float32)
            yield images, path, radii


def generate_popi_cases(data, count, seed):
    """Real phases, with a simulated lesion that follows one of the experts' landmarks."""
    random = np.random.default_rng(seed)
    files = sorted((data / "ct/popi_4d").glob("phase_?0.nrrd"))
    frames = [Volume.from_image(lungreg.read_image(file)) for file in files]
    paths = [lungreg.read_landmarks(f.with_name(f"{f.stem}_landmarks.csv")) for f in files]
    for path in random.permutation(np.swapaxes(paths, 0, 1))[:count]:
        radii = random.choice([8, 12, 20]) * random.uniform(0.8, 1.25, 3)
        yield ([paint_lesion(*pair, radii, 30) for pair in zip(frames, path, strict=True)], path, radii)


def measure_clinical_contours(data):
    """A real CT and its RTSTRUCT. Simulated phases shift the whole image by up to 12 mm."""
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(data / "dicom/lung_ct_rtstruct.tar.xz") as archive:
            archive.extractall(directory, filter="data")
        case = Path(directory, "lung_ct_rtstruct")
        image = Volume.from_image(lungreg.read_image(case / "ct"))
        contours = lungreg.read_structures(case / "rtstruct.dcm")
    outcomes = {}
    for name, depths in (("Ten phases", DEPTHS), ("Three phases", (0, 0.5, 1)), ("A pair", (0, 1))):
        path, outcomes[name] = np.outer(depths, (0, 2, 12)), []
        for index in range(len(path) // 2 + 1):
            images = [image.transform(build_affine(np.eye(3), shift)) for shift in path - path[index]]
            outcomes[name].append(classify(images, contours, path, index))
    return outcomes


def measure(cases, seed):
    random = np.random.default_rng(seed)
    outcomes = {name: [] for name in CONTOURS}
    for images, path, radii in cases:
        for name, errors in CONTOURS.items():
            index = int(random.integers(PHASE_COUNT))
            contour = draw_contour(path[index], radii, random, *errors)
            outcomes[name].append(classify(images, [contour], path, index))
    return outcomes


def count_outcomes(outcomes):
    return [
        (
            name,
            *map(Counter(kind for kind, _ in results).__getitem__, OUTCOMES),
            max(error_mm for _, error_mm in results),
        )
        for name, results in outcomes.items()
    ]


def run(data, _programs, seed=1, count=12):
    columns = ["Contour", *map(str.capitalize, OUTCOMES), "Largest error, mm"]
    for title, cases in (
        ("phantom", generate_phantom_cases(count, seed)),
        ("popi_4d", generate_popi_cases(data, count, seed)),
    ):
        print_table(f"Reference phase: {title}", columns, count_outcomes(measure(cases, seed)))
    rows = count_outcomes(measure_clinical_contours(data))
    print_table("Reference phase: lung_ct_rtstruct", columns, rows)
