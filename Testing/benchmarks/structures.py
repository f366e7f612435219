"""Time and memory against the number of structures, and against the size of their image.

The CT is real. Its breath, its dose and its structures, which are ellipsoids, are simulated.
"""

import tarfile
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import lungreg
from lungreg.core.structures.structure import Structure, build_label_map, resample_mask
from lungreg.core.volume import Volume
from lungreg.numerics.intensities import warp_intensities
from lungreg.numerics.mapping import Mapping, build_field_grid

from .harness import print_table, record_time, run_in_subprocess
from .pairs import load_kernels
from .peers import resample_to_spacing

LABELS, MASKS, CONTOURS = "labels.nii.gz", "masks", "rtstruct.dcm"
CASES = [  # the form, how many structures, and how many times the CT's voxels
    (LABELS, 12, 1),
    (LABELS, 117, 1),
    (LABELS, 117, 10),
    (MASKS, 12, 1),
    (MASKS, 117, 1),
    (CONTOURS, 30, 1),
    (CONTOURS, 300, 1),
]
STEPS = ("Reading", "`register`", "`evaluate`", "`dose_statistics`", "`track`", ".seg.nrrd", "RTSTRUCT")


def create_ellipsoids(grid, count):
    """Each twelve have the same sizes, from a lymph node's to a lung's. The largest come first."""
    random, structures = np.random.default_rng(0), []
    for number in range(count):
        radii = 4 * 1.3 ** (number % 12) * random.permutation([0.7, 1, 1.4])
        centre = grid.centre + random.uniform(-1, 1, 3) * (110, 70, 80)
        box = grid.crop_to_points(np.array([centre - radii, centre + radii]))
        z, y, x = np.indices(box.shape, sparse=True)
        axes = zip((x, y, z), box.spacing, box.index(centre), radii, strict=True)
        inside = sum(np.float32((i - centre_index) * mm / radius) ** 2 for i, mm, centre_index, radius in axes) < 1
        structures.append(Structure.from_mask(f"Organ {number}", Volume(inside, box)))
    return sorted(structures, key=lambda structure: -structure.volume_ml)


def simulate(ct_directory, root, form, count, factor):
    image = lungreg.read_image(ct_directory)
    if factor > 1:
        image = resample_to_spacing(image, np.divide(image.GetSpacing(), np.cbrt(factor)))
    ct = Volume.from_image(image)
    nodes = build_field_grid(ct.grid, 8)
    bump = np.exp(-((nodes.get_points() - ct.grid.centre) ** 2).sum(axis=-1, keepdims=True) / 120**2)
    for phase in range(3):
        breath = Mapping(Volume(np.float32(bump * (0, 1, 5) * phase), nodes))
        sitk.WriteImage(warp_intensities(ct, breath, ct.grid).to_image(), root / f"{phase}.nrrd")
    sitk.WriteImage(Volume(np.float32(60 * bump[..., 0]), nodes).to_image(), root / "dose.nrrd")

    structures = create_ellipsoids(ct.grid, count)
    if form == LABELS:
        sitk.WriteImage(build_label_map(structures, range(1, count + 1), ct.grid).to_image(), root / form)
    elif form == MASKS:
        (root / form).mkdir()
        for part in structures:
            mask = Volume(resample_mask(part.mask, ct.grid), ct.grid).to_image()
            sitk.WriteImage(mask, root / form / f"{part.name}.nii.gz", True, 1)
    else:
        lungreg.write_dicom_structures(structures, root / form, reference=ct_directory)
    return {}


def measure(ct_directory, root, form):
    load_kernels()
    phases, figures = [sitk.ReadImage(root / f"{phase}.nrrd") for phase in range(3)], {}
    timers = (record_time(figures, step) for step in STEPS)
    with next(timers):
        structures = lungreg.read_structures(root / form)
    with next(timers):
        result = lungreg.register(phases[2], phases[0], structures=structures)
    with next(timers):
        lungreg.evaluate(result, fixed_structures=structures, moving_structures=structures)
    with next(timers):
        lungreg.dose_statistics(root / "dose.nrrd", structures)
    with next(timers):
        lungreg.track(phases, reference=0, structures=structures)
    with next(timers):
        lungreg.write_structures(result.structures, root / "out.seg.nrrd", overwrite=True)
    with next(timers):
        lungreg.write_dicom_structures(result.structures, root / "out.dcm", reference=ct_directory, overwrite=True)
    return figures | {"voxels": phases[0].GetNumberOfPixels() / 1e6}


def run(data, programs):
    def generate_rows(ct_directory):
        for form, count, factor in CASES:
            with tempfile.TemporaryDirectory() as root:
                run_in_subprocess(simulate, ct_directory, Path(root), form, count, factor)
                figures = run_in_subprocess(measure, ct_directory, Path(root), form)
            yield form, count, *(figures[key] for key in ("voxels", *STEPS, "peak_gb"))

    with (
        tempfile.TemporaryDirectory() as directory,
        tarfile.open(data / "dicom" / "lung_ct_rtstruct.tar.xz") as archive,
    ):
        archive.extractall(directory, filter="data")
        columns = ["Given as", "Structures", "Million voxels", *STEPS, "Peak GB"]
        ct_directory = Path(directory) / "lung_ct_rtstruct" / "ct"
        print_table("Many structures: seconds, with three phases", columns, generate_rows(ct_directory))
