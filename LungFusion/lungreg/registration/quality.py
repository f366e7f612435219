"""The verdict of a registration, from the images and from landmarks."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.landmarks import assess_landmark_outliers, compute_tolerance_mm
from lungreg.core.quality import GOOD, Finding, Quality, create_failure, create_warning
from lungreg.core.table import format_cell
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.thread_pool import run_concurrently
from lungreg.segmentation.scan import PreparedScan

from .deformation_checks import assess_deformation
from .multimodal import is_ct_with_non_ct, is_known_monomodal, is_multimodal, is_planar_scan
from .uncertainty import similarity

MIN_TOLERANCE_MM = 2.0  # the lower end of AAPM TG-132's: what a linear map may leave, and a guide may be missed by
_MIN_LOCAL_LNCC, _MIN_REGION_LNCC = 0.1, 0.45  # below the values of the benchmark's unchanged pairs
_MAX_REVERSED_EDGE_FRACTION = 0.03  # one contrast gives under 0.005; two give as little as 0.08
# Each pair holds the value below which the verdict is `failed`, and that below which it is `check`.
_OVERLAP_LIMITS = 0.15, 0.5  # about one lobe, and one lung of two
_MULTIMODAL_EDGE_LIMITS = 0.10, 0.16  # different patients give up to 0.08; true pairs 0.11 to 0.47
_MULTIMODAL_SLICE_EDGE_LIMITS = 0.16, 0.22  # different patients give up to 0.11
_MONOMODAL_SLICE_EDGE_LIMITS = 0.35, 0.45  # different patients give up to 0.32
_WRONG_PAIR_ADVICE = " (match {lncc:.2f}, needs {limit}); check that both images show the same patient and region."


def get_min_region_ncc(scan: PreparedScan) -> float:
    """Return the NCC of normalised detail that confirms the match of a small region.

    True regions give 0.85 and more, but variability maps correlate less than images.
    """
    return _MIN_REGION_LNCC / (2 if is_multimodal(scan) else 1)


def build_quality(findings: list[Finding], figures: dict[str, float] | None = None) -> Quality:
    """Return the quality of the failures among `findings` if there are any, else of all of them."""
    return Quality.from_findings([each for each in findings if each.severity == "failed"] or findings, figures)


def _has_failure(findings: list[Finding]) -> bool:
    return any(finding.severity == "failed" for finding in findings)


def assess_registration(fixed: PreparedScan, moving: PreparedScan, mapping: Mapping) -> Quality:
    """Assess `mapping`, which takes `fixed` points to `moving`, by image similarity and its Jacobian."""
    jobs = [partial(assess, fixed, moving, mapping) for assess in (_assess_images, assess_deformation)]
    (findings, figures), (field_findings, field_figures) = run_concurrently(jobs)
    findings, figures = findings + field_findings, figures | field_figures
    if any(finding.code == "non_corresponding_tissue" for finding in findings):  # which explains a low local LNCC
        findings = [finding for finding in findings if finding.code != "low_local_similarity"]
    lengths = np.linalg.norm(mapping.move(fixed.sample_points) - fixed.sample_points, axis=1)
    figures |= {"mean_motion_mm": lengths.mean(), "largest_motion_mm": lengths.max()}
    for role, scan in (("fixed", fixed), ("moving", moving)):
        if scan.lungs.any():
            figures[f"{role}_lungs_ml"] = scan.lungs.sum() * scan.downsampled.grid.voxel_mm3 / 1000
    return build_quality(findings, figures)


def _assess_images(
    fixed: PreparedScan, moving: PreparedScan, mapping: Mapping
) -> tuple[list[Finding], dict[str, float]]:
    """Return the findings and figures of similarity; for images of unknown kinds, also of their contrast and shape."""
    findings, figures = _assess_similarity(fixed, moving, mapping)
    if not is_multimodal(fixed) and not is_known_monomodal(fixed, moving):
        fraction = figures["reversed_edges"] = similarity.compute_reversed_edge_fraction(fixed, moving, mapping)
        if fraction > _MAX_REVERSED_EDGE_FRACTION or is_ct_with_non_ct(fixed, moving):
            create = create_failure if _has_failure(findings) else create_warning
            template = "The images seem to differ in contrast; if so, set the modality to different."
            findings.append(create("different_contrast", template, reversed_edge_fraction=fraction))
        findings[:0] = _check_shape(fixed, moving, mapping)
    return findings, figures


def has_different_contrast(quality: Quality) -> bool:
    """Whether the registered scans have too many edges of opposite sign for one modality."""
    return quality.figures.get("reversed_edges", 0.0) > _MAX_REVERSED_EDGE_FRACTION


def _assess_similarity(
    fixed: PreparedScan, moving: PreparedScan, mapping: Mapping
) -> tuple[list[Finding], dict[str, float]]:
    """Return the findings and figures of overlap, LNCC and edge LNCC. Only the first failure is reported."""
    metrics = similarity.measure_similarity(fixed, moving, mapping)
    findings, figures = [], {"overlap": metrics.overlap}
    template = "The images share only {overlap_fraction:.0%} of their anatomy"
    if metrics.overlap < _OVERLAP_LIMITS[0]:
        template += "; check that they show the same part of the body."
        findings.append(create_failure("low_overlap", template, overlap_fraction=metrics.overlap))
    elif metrics.overlap < _OVERLAP_LIMITS[1]:
        findings.append(create_warning("low_overlap", template + ".", overlap_fraction=metrics.overlap))
    if not is_multimodal(fixed):
        figures |= {"match": metrics.interior.mean, "worst_match": metrics.interior.low_quantile}
        figures |= {"wall_match": metrics.chest_wall.mean} if metrics.chest_wall else {}
        findings += () if _has_failure(findings) else _check_detail(metrics)
    if is_multimodal(fixed) or is_planar_scan(fixed):  # in 2D the flow can match the detail of two patients
        figures["edge_match"] = similarity.compute_edge_lncc(fixed, moving, mapping)
        findings += () if _has_failure(findings) else _check_edges(fixed, figures["edge_match"])
    return findings, figures


def _check_detail(metrics: similarity.SimilarityMetrics) -> Iterator[Finding]:
    if metrics.interior.mean < similarity.MIN_LNCC:
        template = "Fine detail does not line up" + _WRONG_PAIR_ADVICE
        yield create_failure("low_similarity", template, lncc=metrics.interior.mean, limit=similarity.MIN_LNCC)
    if metrics.has_textureless_lungs:
        yield create_warning("textureless_lungs", "The lungs show no vessels, so only their outline could be matched.")
    elif metrics.interior.low_quantile < _MIN_LOCAL_LNCC:
        template = "5% of the region or more does not line up; look for changed anatomy."
        yield create_warning("low_local_similarity", template, lncc=metrics.interior.low_quantile)
    if metrics.chest_wall is not None and metrics.chest_wall.mean < _MIN_REGION_LNCC:
        template = "The chest wall lines up poorly (match {lncc:.2f})."
        yield create_warning("low_wall_similarity", template, lncc=metrics.chest_wall.mean)


def _check_edges(fixed: PreparedScan, lncc: float) -> Iterator[Finding]:
    limits = _MULTIMODAL_EDGE_LIMITS
    if is_planar_scan(fixed):
        limits = _MULTIMODAL_SLICE_EDGE_LIMITS if is_multimodal(fixed) else _MONOMODAL_SLICE_EDGE_LIMITS
    if lncc < limits[0]:
        template = "Detail along the edges does not line up" + _WRONG_PAIR_ADVICE
        yield create_failure("low_edge_similarity", template, lncc=lncc, limit=limits[0])
    elif lncc < limits[1]:
        template = "The images share little detail (match {lncc:.2f}); look at the overlays."
        yield create_warning("low_edge_similarity", template, lncc=lncc, limit=limits[1])


def _check_shape(fixed: PreparedScan, moving: PreparedScan, mapping: Mapping) -> Iterator[Finding]:
    """Detect SPECT or PET volumes of two patients, which differ in nothing but shape."""
    if is_planar_scan(fixed) or (fixed.lungs.any() and moving.lungs.any()):
        return
    if deformation_mm := similarity.measure_unconfirmed_deformation_mm(fixed, moving, mapping):
        template = (
            "The images differ in shape by {deformation_mm:.0f} mm on average and share no fine detail "
            "that confirms this deformation; check that both show the same patient."
        )
        yield create_warning("unconfirmed_shape_change", template, deformation_mm=deformation_mm)


def assess_landmark_errors(
    mapping: Mapping, landmarks: tuple[Array, Array] | None, grids: tuple[Grid, Grid]
) -> Quality:
    """Assess the mean and the largest TRE by the limits that `evaluate` uses.

    Parameters
    ----------
    landmarks
        Fixed and moving points, each (n, 3) in LPS mm.
    grids
        Of the two images, whose voxel size sets the limit on the mean.
    """
    if landmarks is None:
        return GOOD
    errors = np.linalg.norm(mapping.move(landmarks[0]) - landmarks[1], axis=1)
    error_mm, limit_mm = float(errors.mean()), compute_tolerance_mm(grids)
    if error_mm > limit_mm:
        template = "Landmark error, mean (mm) is {error_text}; it should be at most {limit_mm:.3g}."
        values = {"error_mm": error_mm, "error_text": format_cell(error_mm), "limit_mm": limit_mm}
        return Quality.from_findings([create_failure("mean_landmark_error", template, **values)])
    return Quality.from_findings(assess_landmark_outliers(landmarks[0], errors))
