"""The reference phase comes from the user, the files or the images, and is never guessed."""

import json
import re

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from benchmarks.reference_phase import draw_contour, paint_lesion
from dicom_samples import write_slices
from lungreg import InputError, Organ, Phase
from lungreg.cli.main import main
from lungreg.core.grid import Grid
from lungreg.core.progress import SILENT
from lungreg.core.structures.structure import resample_mask
from lungreg.core.volume import Volume
from lungreg.io.phases import load_phases
from lungreg.motion.reference import fit_edges, list_named_phases, select_reference
from registration_cache import cached_phase_registration  # noqa: F401
from support import get_array, make_image_like, read_csv, resample_to_direction

pytestmark = pytest.mark.usefixtures("cached_phase_registration")

DEPTHS = {0: 0.0, 25: 0.5, 50: 1.0}  # by percent of the cycle


@pytest.fixture(scope="module")
def chest():
    return lungreg.Thorax(spacing_mm=4)


@pytest.fixture(scope="module")
def images(chest):
    return [chest.ct(depth) for depth in DEPTHS.values()]


@pytest.fixture(scope="module")
def tumours(chest):
    return [chest.organs(depth) == Organ.TUMOUR for depth in DEPTHS.values()]


def test_the_reference_of_contours_without_a_phase_is_detected(chest, images, tumours, tmp_path):
    phases = [Phase(image, percent=percent) for image, percent in zip(images, DEPTHS, strict=True)]
    result = lungreg.track(phases, structures={"GTV": tumours[2]}, mid_position=False, zones=True)
    assert result.quality.ok, result.quality
    expected = np.any([get_array(tumour) for tumour in tumours], axis=0)
    assert resample_mask(result.itv[0].mask, chest.grid)[expected].mean() > 0.85
    result.save(tmp_path)
    summary = read_csv(tmp_path / "summary.csv")
    assert result.summary().select_rows(*result.headline_keys[:2]).column("value") == [3, "50%"]
    assert ["Reference", "50%"] in summary
    assert ["Reference source", "images"] in summary
    settings = json.loads((tmp_path / "run.json").read_text("utf-8"))["settings"]
    assert (settings["reference_label"], settings["reference_source"]) == ("50%", "images")


@pytest.mark.parametrize("direction", ["flipped", "oblique"])
def test_edges_identify_the_phase_on_any_grid(images, tumours, direction):
    phases = [Volume.from_image(resample_to_direction(image, direction, (3, 2.5, 4))) for image in images]
    for index, tumour in enumerate(tumours):
        contour = lungreg.Structure.from_mask(
            "GTV", Volume.from_image(resample_to_direction(tumour, direction, (2, 2, 3), 0, sitk.sitkNearestNeighbor))
        )
        (fit,) = fit_edges([contour], phases)
        assert np.flatnonzero(fit.mismatches_mm == 0).tolist() == [index]


@pytest.mark.parametrize("seed", range(12))
def test_the_true_phase_is_never_excluded_and_distant_ones_are(seed):
    random = np.random.default_rng(seed)
    grid = Grid.from_centre((50, 50, 40), np.diag([2.0, -2.0, 3.0]), (0, 0, 0))
    radii, true_index = random.uniform(6, 18, 3), int(random.integers(6))
    angles = np.arange(6) * np.pi / 3
    path = np.column_stack([0 * angles, 2 * np.sin(angles), random.uniform(4, 12) * np.cos(angles)])
    phases = [paint_lesion(Volume(np.full(grid.shape, -850.0), grid), centre, radii, 30) for centre in path]
    for phase in phases:
        phase.array[:] += random.normal(0, 40, grid.shape)
    contour = draw_contour(path[true_index], radii, random, random.uniform(0, 7), error_mm=0.7)
    (fit,) = fit_edges([contour], phases)
    assert fit.mismatches_mm[true_index] == 0
    assert fit.mismatches_mm[np.linalg.norm(path - path[true_index], axis=1) > 5].all()


def test_inputs_of_unknown_phase_require_a_reference(chest, images):
    pair, point = images[::2], chest.move(np.array([[-70.0, 30, -30]]), 1)
    invisible = draw_contour(point[0], np.full(3, 8.0), np.random.default_rng(0))
    for options in ({"structures": [invisible]}, {"points": point}):
        with pytest.raises(InputError, match=r"reference \(--reference\), one of phase_0, phase_1"):
            lungreg.track(pair, **options)
    result = lungreg.track(pair, points=point, reference="phase_1")
    assert (result.reference_source, result.quality.ok) == ("user", True)
    np.testing.assert_allclose(result.points[0, 0], (-70, 30, -30), atol=2)


def test_a_static_point_needs_no_reference(images):
    result = lungreg.track(images[::2], points=[[0, 85, 0]])  # in the spine
    assert result.quality.ok
    assert np.linalg.norm(result.paths.shifts("Point 1")) < 2


def test_contours_of_different_phases_are_refused(images, tumours):
    with pytest.raises(InputError, match="fit different phases"):
        lungreg.track(images[::2], structures={"GTV 0": tumours[0], "GTV 50": tumours[2]})


def test_a_reference_that_the_images_contradict_gives_a_warning(images, tumours):
    result = lungreg.track(images[::2], structures={"GTV": tumours[2]}, reference=0)
    assert result.quality.verdict == "check"
    finding = result.quality.findings[0]
    assert finding.code == "reference_mismatch"
    assert finding.values == {"structure": "GTV", "phase": "phase 1", "reference": "phase 0"}


def test_dicom_contours_name_a_phase_unless_they_refer_to_another_scan(images, tumours, tmp_path):
    for percent, image in ((0, images[0]), (50, images[2])):
        write_slices(tmp_path / f"ct/{percent}", image, NominalPercentageOfRespiratoryPhase=percent)
    write_slices(tmp_path / "average", images[1])
    for scan, source, verdict in (("ct/50", "file", "good"), ("average", "images", "check")):
        file = tmp_path / f"{source}.dcm"
        lungreg.write_dicom_structures({"GTV": tumours[2]}, file, reference=tmp_path / scan)
        result = lungreg.track(tmp_path / "ct", structures=file)
        assert (result.reference, result.reference_source) == (1, source)
        assert result.quality.verdict == verdict
    # A contour without a phase is checked against the phase that another one names.
    inhale = lungreg.Structure.from_mask("Inhale GTV", Volume.from_image(tumours[0]))
    structures = [*lungreg.read_structures(tmp_path / "file.dcm"), inhale]
    phases = lungreg.read_phases(tmp_path / "ct")
    named = list_named_phases(phases, [structures])
    selected = select_reference(phases, None, named, structures, None, SILENT)
    assert selected.quality.codes == ("reference_mismatch",)
    assert selected.quality.findings[0].values == {"structure": "Inhale GTV", "phase": "0%", "reference": "50%"}


def test_an_ambiguous_number_is_rejected_and_the_suggested_label_accepted(images, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = ["phase_1.nrrd", "phase_2.nrrd"]
    for file, image in zip(files, images[::2], strict=True):
        sitk.WriteImage(image, file)
    with pytest.raises(InputError, match="ambiguous"):
        lungreg.track(files, reference=1)
    arguments = ["track", *files, "--no-mid-position", "--zones", "-q", "-o", "out", "--reference"]
    assert main([*arguments, "1"]) == 2
    labels = re.findall(r"phase_\d", capsys.readouterr().err)
    assert list(map(lungreg.read_phases(files).find_index, labels)) == [0, 1]
    assert main([*arguments, labels[0]]) == 0
    assert ["Reference", "phase 1"] in read_csv("out/summary.csv")
    rows = [f"{name},track,{';'.join(files)},{name},yes,yes" for name in ("1", labels[0])]
    (tmp_path / "cases.csv").write_text("\n".join(["case,command,phases,reference,no_mid_position,zones", *rows]))
    main(["batch", "cases.csv", "-q", "-o", "batch"])
    assert "ambiguous" in (tmp_path / "batch/summary.csv").read_text("utf-8")
    assert ["Reference", "phase 1"] in read_csv("batch/phase_1/summary.csv")


@pytest.mark.parametrize(
    ("labels", "reference", "expected"),
    [
        (["phase 1", "phase 2"], 0, 0),
        (["phase 1", "phase 2"], "2", 1),
        (["phase 00", "phase 50"], "Phase_0", 0),
        (["0%", "50%"], 50, 1),
        (["0%", "50%"], "50.0 %", 1),
        (["25% in", "25% ex"], "25%_ex", 1),
        (["25% in", "25% ex"], 25, None),
        ([f"{5 * index}%" for index in range(20)], 5, None),
    ],
)
def test_a_reference_needs_exactly_one_meaning(images, labels, reference, expected):
    phases = load_phases([Phase(images[0], label) for label in labels])
    if expected is None:
        with pytest.raises(InputError, match="ambiguous"):
            phases.find_index(reference)
    else:
        assert phases.find_index(reference) == expected


@pytest.mark.parametrize(
    "options",
    [
        *({"flow": lungreg.FlowSettings.published(), "method": m} for m in ("rigid", "pf", "demons")),
        *({"seed": 3, "method": m} for m in ("of", "diffeomorphic-demons")),
        {"dose_unit": "cGy"},
        {"weights": [1, 2, 1], "mid_position": False},
    ],
)
def test_an_option_without_effect_is_refused(images, options):
    with pytest.raises(InputError, match=rf"^{next(iter(options))} .*no effect"):
        lungreg.track(images, **options)


def test_a_dose_alone_needs_no_phase(images):
    dose = make_image_like(images[0], np.full(get_array(images[0]).shape, 2, np.float32))
    result = lungreg.track(images[::2], dose=dose)
    assert (result.reference, result.reference_source) == (0, "default")
