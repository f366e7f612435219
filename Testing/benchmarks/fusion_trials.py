"""Records what the calibration needs from the simulated cohort: unchanged, mirrored and with mismatched patients."""

import numpy as np

from lungreg.core.grid import build_affine
from lungreg.core.progress import Progress
from lungreg.core.structures.structure import as_structures
from lungreg.core.volume import Volume
from lungreg.fusion.analysis import analyze_spect
from lungreg.fusion.anatomy.ct_anatomy import CtAnatomy
from lungreg.fusion.camera.attenuation import AttenuationMap
from lungreg.fusion.camera.tracer import Tracer
from lungreg.fusion.fitting import LobeFitter, compute_mismatch_features
from lungreg.fusion.quality import assess_fusion
from lungreg.fusion.quantification.regions import LungRegions
from lungreg.fusion.search import FLIPS
from lungreg.fusion.settings import FusionOptions
from lungreg.segmentation.lobes import find_lobes

from . import cohort

_CALIBRATED_CODES = ("spect_shape_mismatch", "spect_mirrored")


def _select_tracers(study, number):
    """A quarter of the studies have perfusion alone, and an eighth ventilation alone."""
    names = {1: ["perfusion"], 6: ["perfusion"], 3: ["ventilation"]}.get(number % 8)
    return {name: Volume.from_image(study.images[name]) for name in names or cohort.TRACERS[::-1]}


def _run_fusion(ct, regions, spect, model):
    analysis = analyze_spect(CtAnatomy(ct, 0, regions, regions), spect, model, FusionOptions(), Progress(None))
    lobe_fit, quality = analysis.lobe_fit, assess_fusion(analysis)
    other_reasons = [finding.message for finding in quality.findings if finding.code not in _CALIBRATED_CODES]
    return analysis, {
        "foreign": compute_mismatch_features(lobe_fit.posterior, lobe_fit.misfit).tolist(),
        "mirror": lobe_fit.mirror[1:],
        "is_mirrored": lobe_fit.mirror.is_mirrored,
        "verdict": quality.verdict,
        "fails_otherwise": quality.failed and bool(other_reasons),
        "other_reasons": other_reasons,
        "figures": quality.figures,
    }


def _run_true_trial(study, ct, regions, spect, model):
    analysis, record = _run_fusion(ct, regions, spect, model)
    moved = analysis.mapping.move(study.spect_points)
    record["displacement"] = float(np.linalg.norm(moved - study.ct_points, axis=1).mean())
    record["protocol"] = {key: str(study.protocol[key]) for key in ("kind", "cut", "disease")}
    record["corrected"], record["tracers"] = study.corrected, []
    for name, counts in analysis.counts.items():
        reconstruction, truth = analysis.reconstructions[name], np.array(list(study.truth[name].values()))
        record["tracers"].append(
            {
                "errors": (counts.percents - truth).tolist(),
                "plain_errors": (100 * counts.uncorrected / counts.uncorrected.sum() - truth).tolist(),
                "ranges": np.sqrt(counts.squared_range.diagonal()).tolist(),
                "terms": counts.variance_terms.tolist(),
                "evidence": np.array(reconstruction.feature_vectors).tolist(),
                "taken": reconstruction.resolved_corrected,
            }
        )
    return record


def _run_mirrored_trial(ct, regions, spect, model, number):
    mirror = build_affine(np.diag(list(FLIPS.values())[number % len(FLIPS)]), 0)
    spect = {name: image.transform(mirror) for name, image in spect.items()}
    name = next(iter(spect))
    tracer = Tracer.from_volume(spect[name], name, regions.shape.weights.sum())
    fitter = LobeFitter(regions, [tracer], AttenuationMap.from_ct(ct, 0, regions.shape.points), None)
    check = fitter.initialize_fit(fitter.build_basis(model), Progress(None))[1]
    if check.is_mirrored:  # the rest of the fusion would not change that
        return {"mirror": check[1:], "is_mirrored": True, "verdict": "failed"}
    return _run_fusion(ct, regions, spect, model)[1]


def run_trials(data, numbers):
    """Records of each study; of every third one mirrored; and of every other with the previous one's SPECT."""
    previous_spect = None
    for number in numbers:
        study = cohort.simulate_cohort_study(data, number)
        lobes = as_structures(study.images["lobes"], "The lobes")
        ct, regions = (Volume.from_image(study.images["ct"]), LungRegions.from_structures(find_lobes(lobes, None)))
        spect, model = _select_tracers(study, number), cohort.train_fold_model(data, study.fold)
        records = {"true": _run_true_trial(study, ct, regions, spect, model)}
        if number % 3 == 0:
            records["mirrored"] = _run_mirrored_trial(ct, regions, spect, model, number // 3)
        if number % 2 and previous_spect is not None:
            records["foreign"] = _run_fusion(ct, regions, previous_spect, model)[1]
        previous_spect = spect
        yield from (record | {"number": number, "case": case} for case, record in records.items())
