"""The small simulated files that the docstrings' examples and the parity tests read."""

import numpy as np
import SimpleITK as sitk

import lungreg
from dicom_samples import write_slices
from lungreg.core.volume import Volume
from lungreg.phantom.study import simulate_example_study
from lungreg.phantom.thorax import extract_lobe_structures, simulate_example_lungs
from support import get_array, make_image_like


def write_examples(directory):
    """Write the files into `directory`, and return it."""
    thorax = lungreg.Thorax(spacing_mm=4)
    study, points = simulate_example_study(thorax), thorax.landmarks(count=30)
    dose = make_image_like(study.ct, np.full(get_array(study.ct).shape, 2, np.float32))
    images = {"inhale": study.ct, "exhale": thorax.ct(1), "dose": dose}
    for name, image in (images | {n: getattr(study, n) for n in ("perfusion", "ventilation")}).items():
        sitk.WriteImage(image, directory / f"{name}.nrrd")
    for percent, name in ((0, "inhale"), (50, "exhale")):
        write_slices(directory / "4dct", images[name], NominalPercentageOfRespiratoryPhase=percent)
    for name, phase in (("inhale", 0), ("exhale", 1)):
        np.savetxt(directory / f"{name}.csv", thorax.move(points, phase), "%.4f", ",", header="l,p,s", comments="")
    lungreg.write_structures(extract_lobe_structures(Volume.from_image(study.lobes)), directory / "lobes.seg.nrrd")
    tumour = {"GTV": thorax.organs(1) == lungreg.Organ.TUMOUR}
    lungreg.write_structures(tumour, directory / "tumour.seg.nrrd")
    for number, lobes in enumerate(simulate_example_lungs(4), 1):
        lungreg.write_structures(lobes, directory / f"people/person_{number}.seg.nrrd")
    sitk.WriteTransform(sitk.TranslationTransform(3, (0, 0, 5)), directory / "shift.tfm")
    sitk.WriteTransform(sitk.TranslationTransform(3, (10, -5, 15)), directory / "translation.tfm")
    (directory / "cases.csv").write_text("target,source\npeople/person_1.seg.nrrd,lobes.seg.nrrd\n")
    return directory
