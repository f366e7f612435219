"""The verdict of one propagated structure: the error bound at its outline, and anatomical change."""

import numpy as np

from lungreg.core.landmarks import MAX_MEAN_ERROR_MM
from lungreg.core.quality import GOOD, Quality, create_warning
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.masks.voxels import extract_boundary_bits, find_set_voxels, pack_mask

from .retained_scans import DownsampledPair
from .tumour_change import measure_solid_volume_change

_MAX_BOUND_RADII = 0.27  # the shift that gives a sphere a Dice of 0.8, TG-132's tolerance


def assess_propagated_structure(
    pair: DownsampledPair, mapping: Mapping, bound: Volume, fixed: Structure, moving: Structure
) -> Quality:
    """Assess a structure, given in the fixed and in the moving image, by the error `bound` in mm and by its HU.

    A finding `structure_changed` has `difference_ml`, the solid volume in the fixed less that in the moving image.
    """
    if not (fixed.mask.array.any() and moving.mask.array.any()):
        return GOOD
    mask, image, findings = fixed.mask, pair.fixed.downsampled, []
    outline = mask.grid.to_physical(find_set_voxels(extract_boundary_bits(pack_mask(mask.array), mask.grid.shape)))
    bound_mm, radius_mm = float(np.median(sample(bound, outline))), float(np.cbrt(fixed.volume_ml * 750 / np.pi))
    centre = outline.mean(axis=0)
    # Above the pair's smallest bound by TG-132's tolerance and a voxel, over which the bound is blurred.
    if bound_mm > max(bound.array.min() + MAX_MEAN_ERROR_MM + image.grid.spacing.min(), _MAX_BOUND_RADII * radius_mm):
        template = "The outline of {name} may be off by {bound_mm:.0f} mm: little around it lines up."
        findings.append(create_warning("uncertain_outline", template, centre, name=fixed.name, bound_mm=bound_mm))
    are_cts = pair.is_monomodal and pair.fixed.is_ct and pair.moving.is_ct
    if are_cts and fixed.role not in ("external", "other") and image.grid.contains(outline).any():
        change = measure_solid_volume_change(pair, mapping, fixed)
        if change.is_significant:
            template = (
                "{name} is not the same in the two images: the solid tissue in and next to it differs by "
                "{volume_ml:.1f} mL. It may have grown, shrunk or moved; check its outline."
            )
            values = {"difference_ml": change.difference_ml, "volume_ml": abs(change.difference_ml)}
            findings.append(create_warning("structure_changed", template, centre, name=fixed.name, **values))
    return Quality.from_findings(findings, {"error_bound_mm": bound_mm})
