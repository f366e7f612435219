"""Registration across modalities and in 2D: errors on known deformations, and verdicts."""

import numpy as np
import SimpleITK as sitk

import lungreg
from contrasts import make_deformed_pair, make_multimodal_pair, simulate_mr_contrast
from lungreg.registration.settings import VARIABILITIES
from support import ImagePair

from .harness import print_table


def extract_axial_slice(image, fraction=0.5):
    return image[:, :, int(fraction * image.GetDepth())]


def extract_coronal_slice(image):
    return image[:, image.GetHeight() // 2, :]


def measure_errors(name, pair, variabilities):
    results = [lungreg.register(*pair[:2], variability=kind) for kind in variabilities]
    cells = [f"{pair.compute_mean_tre(result.transform):.2f} {result.quality.verdict}" for result in results]
    voxel = " x ".join(f"{side:.2g}" for side in pair.fixed.GetSpacing())
    return name, voxel, np.linalg.norm(pair[2] - pair[3], axis=1).mean(), *cells


def assess_pair(name, fixed, moving):
    result = lungreg.register(fixed, moving)
    match = result.quality.figures.get("edge_match", "not measured")
    return name, result.modality, match, result.quality.verdict


def run(data, programs):
    abdomen, mr = (sitk.ReadImage(data / "other/abdomen_ct_mr" / f"{role}.nrrd") for role in ("fixed", "moving"))
    chest = sitk.ReadImage(data / "spect/real_ct/ct.nrrd")
    breaths = {name: ImagePair.read(data / "ct" / name) for name in ("popi_pair", "followup")}
    slices = {
        "Abdomen, axial": extract_axial_slice(abdomen),
        "Chest, axial": extract_axial_slice(chest),
        "Chest, coronal": extract_coronal_slice(chest),
    }
    cases = {name: make_multimodal_pair(ct) for name, ct in ({"Abdomen": abdomen, "Chest": chest} | slices).items()}
    cases |= {name: pair._replace(moving=simulate_mr_contrast(pair.moving)) for name, pair in breaths.items()}
    columns = "Case", "Voxel, mm", "Before"
    print_table(
        "CT against a simulated second contrast: mean error in mm",
        (*columns, *VARIABILITIES),
        (measure_errors(name, pair, VARIABILITIES) for name, pair in cases.items()),
    )
    print_table(
        "Slices of one modality: mean error in mm",
        (*columns, "After"),
        (measure_errors(name, make_deformed_pair(ct), VARIABILITIES[:1]) for name, ct in slices.items()),
    )
    popi, followup = (pair.fixed for pair in breaths.values())
    pairs = {
        "One person: real CT and MR": (abdomen, mr),
        "Two people: chest CT, real MR": (chest, mr),
        "Two people: chest CT, simulated contrast": (chest, simulate_mr_contrast(popi)),
        "Two people: the other way round": (popi, simulate_mr_contrast(chest)),
        "Two people: one lung": (followup, simulate_mr_contrast(chest)),
        "Two people: axial slices": (extract_axial_slice(popi), extract_axial_slice(chest)),
        "Two people: coronal slices": (extract_coronal_slice(popi), extract_coronal_slice(chest)),
        "Two people: axial slices, simulated contrast": (
            extract_axial_slice(popi),
            simulate_mr_contrast(extract_axial_slice(chest)),
        ),
        "Two people: coronal slices, simulated contrast": (
            extract_coronal_slice(popi),
            simulate_mr_contrast(extract_coronal_slice(chest)),
        ),
    }
    print_table(
        "Verdicts",
        ("Pair", "Modality", "Match along edges", "Verdict"),
        (assess_pair(name, *images) for name, images in pairs.items()),
    )
