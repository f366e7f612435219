"""A verdict includes all measurements, is stored with its result, and is inherited by derived results."""

import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from lungreg import ModelSettings, Quality
from lungreg.cli.main import main
from lungreg.core.quality import create_failure

FAILED = Quality.from_findings([create_failure("folded_field", "The displacement field folds.")])


def test_landmarks_decide_a_registrations_verdict(breath):
    images, fixed_points = (breath.fixed, breath.moving), breath.fixed_points
    inner = np.abs(fixed_points).max(axis=1) < 100
    for shift, verdict in ((0, "good"), (12, "failed")):
        moving_points = breath.moving_points[inner] + (shift, 0, 0)
        points = {"fixed_landmarks": fixed_points[inner], "moving_landmarks": moving_points}
        result = lungreg.register(*images, **points)
        assert result.quality.verdict == verdict
        measured = lungreg.evaluate(result.mapping, fixed=images[0], moving=images[1], **points)
        assert result.quality.reasons == measured.quality.reasons


def test_derived_results_inherit_a_failure(breath, registered, study, tmp_path):
    failed = replace(registered, quality=FAILED)
    points = {"fixed_landmarks": breath.fixed_points, "moving_landmarks": breath.moving_points}
    assert lungreg.evaluate(registered.transform, **points).quality.ok
    failed.save(tmp_path)
    lobes = failed.carry(study.lobes)
    for derived in (
        lungreg.evaluate(failed, **points),
        lungreg.evaluate(failed.transform, **points),
        lungreg.evaluate(tmp_path / "transform.h5", **points),
        lungreg.evaluate(tmp_path, **points),
        lungreg.evaluate(lungreg.read_transform(tmp_path / "transform.h5"), **points),
        lungreg.evaluate(registered, moving=tmp_path / "warped.nrrd", **points),
        lungreg.evaluate(registered, moving=failed.warp(breath.moving), **points),
        lungreg.align_shapes(lobes, study.lobes),
    ):
        assert derived.quality.failed
        assert derived.quality.codes[0] == "folded_field"

    arguments = ["evaluate", str(tmp_path / "transform.h5"), "-q", "-o", str(tmp_path / "measured")]
    assert main(arguments) == 1
    assert json.loads((tmp_path / "measured/run.json").read_text())["verdict"] == "failed"


def test_a_replaced_transform_file_inherits_no_verdict(registered, tmp_path):
    replace(registered, quality=FAILED).save(tmp_path)
    sitk.WriteTransform(sitk.TranslationTransform(3), tmp_path / "transform.h5")
    points = dict.fromkeys(("fixed_landmarks", "moving_landmarks"), np.eye(3))
    assert lungreg.evaluate(tmp_path / "transform.h5", **points).quality.ok


@pytest.mark.parametrize("fill", [-1000, -3024])
def test_air_around_the_patient_needs_no_field(breath, registered, fill):
    points = {"fixed_landmarks": breath.fixed_points, "moving_landmarks": breath.moving_points}
    padded = sitk.ConstantPad(breath.fixed, (30, 30, 0), (30, 30, 0), fill)
    assert lungreg.evaluate(registered.transform, fixed=padded, **points).quality.ok
    longer = sitk.MirrorPad(breath.fixed, (0, 0, 30), (0, 0, 0))
    (reason,) = lungreg.evaluate(registered.transform, fixed=longer, **points).quality.reasons
    assert "outside the transform's field" in reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": ModelSettings(alpha=0.3)}, "Alpha and beta"),
        ({"prior": ModelSettings("penalty", beta=0.3)}, "Alpha and beta"),
        ({"method": "none", "prior": "free"}, "no effect"),
        ({"remove": ["RUM"], "fev1": 2.1}, "'RUM' cannot be removed"),
        ({"remove": ["RUL"], "fev1": -2.1}, "FEV1 must be"),
        ({"remove": ["RUL"]}, "together with"),
    ],
)
def test_a_fusion_refuses_before_the_fit(study, options, message):
    def assert_not_started(done, _stage):
        assert done == 0

    with pytest.raises(lungreg.InputError, match=message):
        lungreg.fuse(study.ct, study.lobes, perfusion=study.perfusion, progress=assert_not_started, **options)


def test_one_image_is_not_both_tracers(study):
    copy = sitk.Cast(study.perfusion, sitk.sitkFloat32)
    with pytest.raises(lungreg.InputError, match="one image"):
        lungreg.fuse(study.ct, study.lobes, perfusion=study.perfusion, ventilation=copy)
