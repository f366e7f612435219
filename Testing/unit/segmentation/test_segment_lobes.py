"""`segment_lobes` on the phantom, whose fissures are known planes."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import lungreg
from benchmarks.lobes import compute_lobe_dice, measure_mean_offset_mm, remove_lobe
from dicom_samples import write_slices
from lungreg.cli.main import main
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample_nearest
from lungreg.phantom.thorax import Thorax
from lungreg.segmentation.fissures.surface import find_fissure_points
from lungreg.segmentation.pipeline import measure_fissures
from lungreg.segmentation.scan import PreparedScan
from support import get_array, make_image_like, read_csv, resample_to_direction

LEFT_HALF = np.s_[80:]  # of the phantom's columns, with the trachea


@pytest.fixture(scope="module")
def phantom():
    thorax = Thorax(spacing_mm=2, fissures=True)
    return thorax.ct(), thorax.organs()


@pytest.fixture(scope="module")
def truth(phantom):
    return Volume.from_image(phantom[1])


@pytest.fixture(scope="module")
def lobes(phantom):
    return lungreg.segment_lobes(phantom[0])


def test_visible_fissures_give_accurate_lobes_and_a_good_verdict(lobes, truth):
    assert min(compute_lobe_dice(get_array(lobes.label_map), truth.array)) > 0.975
    assert (lobes.quality.verdict, lobes.absent) == ("good", ())
    for fissure in lobes.fissures.values():
        assert (fissure.verdict, fissure.completeness_percent > 90) == ("good", True)
        assert abs(measure_mean_offset_mm(fissure, truth)) < 0.5
    assert lobes.labels.array[truth.array == lungreg.Organ.TUMOUR].mean() > 0.8 * lungreg.Organ.RLL
    is_central = ndimage.binary_dilation(np.isin(truth.array, range(1, 6)), iterations=2)
    assert not lobes.labels.array[(truth.array == lungreg.Organ.AIRWAY) & ~is_central].any()


def test_the_saved_lobes_keep_their_terminology(lobes, tmp_path):
    lobes.save(tmp_path / "out")
    header = sitk.ReadImage(tmp_path / "out/lobes.seg.nrrd")
    assert "SCT^72481006^Middle lobe of right lung" in header.GetMetaData("Segment3_Tags")
    assert np.array_equal(get_array(header), lobes.labels.array)
    assert "Left oblique fissure, seen" in lungreg.read_structures(tmp_path / "out/fissures.seg.nrrd")
    assert len(read_csv(tmp_path / "out/fissure_completeness.csv")) >= len(lobes.fissures)
    assert "Right horizontal" in (tmp_path / "out/report.html").read_text("utf-8")


def test_a_fissure_follows_points_against_its_sheet(lobes):
    points = [(x, y, 27) for x in (-90, -50) for y in (-45, -10)]  # 15 mm above the horizontal fissure
    corrected = lobes.correct(right_horizontal=points)
    for offset_mm, label in ((2, lungreg.Organ.RUL), (-2, lungreg.Organ.RML)):
        assert set(sample_nearest(corrected.labels, np.add(points, (0, 0, offset_mm)))) == {label}
    assert sample_nearest(corrected.labels, np.array([(-70, -28, 22)])) == lungreg.Organ.RML
    assert corrected.fissures["right_horizontal"].verdict == "check"
    assert min(np.take(compute_lobe_dice(corrected.labels.array, lobes.labels.array), (0, 1, 4))) > 0.995


def test_an_incomplete_fissure_is_measured_and_mapped(phantom, truth):
    ct, points = get_array(phantom[0]).copy(), truth.grid.get_points()
    is_erased = (np.abs(points[..., 2] - 0.95 * points[..., 1] + 5) < 5) & (points[..., 1] < 0) & (truth.array < 3)
    is_erased &= truth.array > 0
    ct[is_erased] = (
        -870 + 0.3 * points[..., 1][is_erased] + np.random.default_rng(0).normal(0, 18, is_erased.sum())
    ).round()
    expected_percent = 100 * np.mean(find_fissure_points(truth, "left_oblique")[:, 1] > 0)
    image = resample_to_direction(make_image_like(phantom[0], ct)[LEFT_HALF], "coronal", (2, 2, 2))
    result = lungreg.segment_lobes(image, absent=["RUL", "RML", "RLL"])
    fissure = result.fissures["left_oblique"]
    assert fissure.completeness_percent == pytest.approx(expected_percent, abs=8)
    visibility = Volume.from_image(fissure.visibility_map)
    assert np.mean(visibility.grid.get_points(visibility.array == 2)[:, 1] > -4) > 0.95
    assert np.mean(visibility.grid.get_points(visibility.array == 1)[:, 1] < 4) > 0.9

    # Given lobes whose boundary lies 2 mm beside the sheet give the same figure.
    given = truth.with_values(np.roll(truth.array * (truth.array < 3), 1, axis=0))
    measured = measure_fissures(PreparedScan.from_volume(Volume.from_image(image)), given)
    assert measured["left_oblique"].completeness_percent == pytest.approx(expected_percent, abs=8)


def test_a_resected_lobe_is_named_and_not_invented(phantom, truth):
    ct = remove_lobe(remove_lobe(*phantom, lungreg.Organ.RUL), phantom[1], lungreg.Organ.LLL)
    result = lungreg.segment_lobes(ct)
    assert (result.absent, list(result.fissures)) == (("LLL", "RUL"), ["right_oblique"])
    assert [f.values["lobes"] for f in result.quality.findings if f.code == "lobe_absent"] == [("LLL",), ("RUL",)]
    assert min(np.take(compute_lobe_dice(result.labels.array, truth.array), (0, 3, 4))) > 0.9
    with pytest.raises(lungreg.InputError, match="no right horizontal fissure"):
        result.correct(right_horizontal=[(-80, -40, 10)])


def test_noise_shows_no_fissure_and_a_missing_lung_is_named(phantom, truth, tmp_path, monkeypatch):
    lung = np.isin(truth.array, (1, 2))
    noise = np.random.default_rng(0).normal(0, 40, lung.shape)
    ct = np.where(lung, -850 + noise, np.where(truth.array > 0, 40, get_array(phantom[0]))).clip(-1024)
    write_slices(tmp_path / "ct", make_image_like(phantom[0], ct.astype(np.int16)))
    monkeypatch.chdir(tmp_path)
    results, save = [], lungreg.LobeSegmentation.save
    monkeypatch.setattr(
        lungreg.LobeSegmentation, "save", lambda self, *a, **k: (results.append(self), save(self, *a, **k))
    )
    main(["lobes", "ct", "--dicom", "-o", "out"])

    (result,) = results
    assert (result.absent, set(result.quality.codes)) == (("RUL", "RML", "RLL"), {"lung_absent", "fissure_not_seen"})
    fissure = result.fissures["left_oblique"]
    assert fissure.completeness_percent < 10
    assert fissure.uncertainty_mm > max(4, abs(measure_mean_offset_mm(fissure, truth)) / 3)
    for name in ("lobes_seg.dcm", "lobes_rtstruct.dcm"):
        volumes_ml = [structure.volume_ml for structure in lungreg.read_structures(f"out/{name}")]
        assert volumes_ml == pytest.approx([structure.volume_ml for structure in result.structures], rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dicom": True}, "read from DICOM"),
        ({"absent": ["none", "RML"]}, "either lobes or none"),
        ({"absent": ["lingula"]}, "lingula"),
        ({"left_oblique": np.zeros((201, 3))}, "at most 200"),
    ],
)
def test_invalid_options_are_refused(phantom, options, message):
    with pytest.raises(lungreg.InputError, match=message):
        lungreg.segment_lobes(phantom[0], **options)


def test_a_point_in_the_other_lung_is_refused(lobes):
    with pytest.raises(lungreg.InputError, match="outside the left lung"):
        lobes.correct(left_oblique=[(-80, 0, 0)])
