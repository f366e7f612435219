"""A structure's role comes from the user, else from its file, else from its name."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

import lungreg
from dicom_samples import write_slices
from dose_samples import make_box, make_dose, write_typed_structures
from lungreg import InputError, dose_statistics, read_structures
from lungreg.core.structures.classification import ROLES
from lungreg.core.structures.terminology import classify_segment_tags
from lungreg.core.volume import Volume
from referees import list_dciodvfy_errors

NAMES_BY_ROLE = {
    "GTV": "GTVp;GTV50;Tumor_c40;Lung lesion;GTV lung exhale;GTV_Lung-RUL;RUL-GTV;PET-GTV;Lung_GTV",
    "ITV": "iGTV;ITV_4D;4D-ITV;GTV ITV;ICTV",
    "CTV": "CTV 60;CTVn1;CTV_bed",
    "PTV": "PTV_5400;GTV PTV;PTV_lung;PTV-Cord;PTV-GTV;zPTV_opt;SBRT PTV;Zielvolumen",
    "derived": "Esophagus-PTV;Heart!PTV;Esoph_PTV;Lung_wo_GTV;Lung_L-GTV;LIVER-CTV;Lungs sub GTVs;"
    "LungsMinusGTV;Herz ohne PTV;Ring_PTV;Body - PTV;GTV+5mm;SpinalCord_PRV05;Heart – PTV",
    "organ": "Heart;Tumor Bed;Lung_L;lung_vessels;Nodes;7",
    "external": "BODY;External;Außenkontur",
    "other": "CouchSurface;Bolus 5mm",
}
LUNG_PAIRS = [
    ("Lung_L", "Lung_R"),
    ("Lunge li", "Lunge re"),
    ("Pulmón izq", "Pulmon der"),
    ("LLung", "RLung"),
    ("LTLUNG", "RTLUNG"),
    ("LLung_c00", "RLung_c00"),
    ("Poumon G", "Poumon D"),
    ("Polmone sx", "Polmone dx"),
    ("Long li", "Long re"),
    ("Lung_Ipsi", "Lung_Contra"),
    ("lung_upper_lobe_left", "Lung (R)"),
]
EQD2 = {"quantity": "EQD2", "fractions": 5}


def make_lungs(left="Lung_L", right="Lung_R"):
    return [make_box(left, 10, (20, 0, 0)), make_box(right, 10, (-20, 0, 0))]


def get_roles(structures):
    return {structure.name: structure.role for structure in structures}


@pytest.mark.parametrize("role", NAMES_BY_ROLE)
def test_a_name_gives_its_role_in_any_letter_case(role):
    for name in NAMES_BY_ROLE[role].split(";"):
        spellings = [name] if name == "LungsMinusGTV" else [name, name.upper(), name.lower()]
        assert {make_box(spelling).role for spelling in spellings} == {role}, name


@given(st.text(max_size=30))
def test_any_name_has_a_role(name):
    assert make_box(name).role in ROLES


@pytest.mark.parametrize("name", ["Esophagus-PTV", "Heart!PTV", "Esoph_PTV", "Lung_wo_GTV"])
def test_an_organ_minus_a_target_has_an_organs_alpha_beta(name):
    result = dose_statistics(make_dose(50), [make_box(name), make_box("PTV")], **EQD2)
    assert [result[name].mean_gy, result["PTV"].mean_gy] == pytest.approx([130, 250 / 3])
    assert result.quality.verdict == "good"
    assert result.table().column("role") == ["derived", "PTV"]


def test_an_ambiguous_name_gives_a_warning_until_the_user_sets_its_role():
    structures = [make_box("Liver_GTV")]
    assert dose_statistics(make_dose(50), structures, dose_unit="Gy", **EQD2).quality.codes == ("role_ambiguous",)
    for role, expected in (("gtv", 250 / 3), ("Organ", 130)):
        result = dose_statistics(make_dose(50), structures, roles={"liver_gtv": role}, **EQD2)
        assert (result["Liver_GTV"].mean_gy, result.quality.ok) == (pytest.approx(expected), True)
        assert result.facts.column("source")[-1] == "user"
    with pytest.raises(InputError, match="must be one of GTV"):
        dose_statistics(make_dose(50), structures, roles={"Liver_GTV": "tumour"})


@pytest.mark.parametrize("name", ["Lung_L-GTV", "Lung_L_GTV", "Lungs-GTV"])
def test_a_lung_minus_its_tumour_is_not_subtracted_from_the_lungs(name):
    dose = Volume.from_image(make_dose(0))
    dose = dose.with_values(np.where(dose.grid.get_points()[..., 0] > 0, 40, 0))
    extras = [make_box("GTV", 1, (20, 0, 0)), make_box(name, 10, (20, 0, 0))]
    result = dose_statistics(dose, [*make_lungs(), *extras])
    assert result["Lungs - GTV"].v(20) == pytest.approx(50, abs=0.2)
    assert result.quality.verdict == "good"


def test_a_small_structure_named_like_a_lung_minus_a_tumour_is_the_tumour():
    result = dose_statistics(make_dose(30), [*make_lungs(), make_box("Lung-GTV", 2, (20, 0, 0))])
    assert result["Lungs - Lung-GTV"].volume_ml == pytest.approx(16 - 0.064)


@pytest.mark.parametrize(("left", "right"), LUNG_PAIRS)
def test_both_lungs_are_identified_in_clinical_spellings(left, right):
    structures = [*make_lungs(left, right), make_box("GTV", 2, (20, 0, 0))]
    lungs = dose_statistics(make_dose(30), structures)["Lungs - GTV"]
    assert lungs.volume_ml == pytest.approx(16 - 0.064)


def test_lungs_that_are_not_recognised_are_reported_and_can_be_named():
    structures = [*make_lungs("左肺", "右肺"), make_box("GTV", 2, (20, 0, 0))]
    assert dose_statistics(make_dose(30), structures, dose_unit="Gy").quality.codes == ("dose_lungs_not_identified",)
    named = dose_statistics(make_dose(30), structures, dose_unit="Gy", lungs=["左肺", "右肺"])
    assert (named.names[-1], named.quality.notes) == ("Lungs - GTV", ())


TYPES = {
    "Boost": "PTV",
    "Lung-GTV": "GTV",
    "ITV": "CTV",
    "Esoph_PTV": "ORGAN",
    "Lung_L": "AVOIDANCE",
    "PTV_help": "CONTROL",
    "Skin": "EXTERNAL",
    "Top": "SUPPORT",
    "ROI 7": "ORGAN",
    "CTV": "",
}
EXPECTED = "PTV GTV ITV organ organ derived external other organ CTV"


@pytest.fixture
def typed(tmp_path):
    codes = {"ROI 7": ("FMA", "7309", "Right lung"), "Skin": ("ICD-O-2", "C44.9", "Skin, NOS")}
    return read_structures(write_typed_structures(tmp_path / "rs.dcm", TYPES, codes))


def test_the_files_types_and_codes_come_before_names(typed):
    assert [structure.role for structure in typed] == EXPECTED.split()
    assert [s.role_source for s in typed] == ["file"] * 9 + ["name"]
    assert (typed["ROI 7"].anatomy, typed["ROI 7"].side) == ("lung", "right")
    assert typed.table().column("Role") == EXPECTED.split()


@pytest.mark.outside_program
def test_roles_survive_a_segmentation_file_and_an_export(typed, tmp_path):
    write_slices(tmp_path / "ct", make_dose(0, (40, 24, 24), (20, 0, 0)))
    structures = [*typed, make_box("GTV shaped organ", 8).with_role("organ")]
    lungreg.write_structures(structures, tmp_path / "saved.seg.nrrd")
    saved = read_structures(tmp_path / "saved.seg.nrrd")
    lungreg.write_dicom_structures(saved, tmp_path / "out.dcm", reference=tmp_path / "ct")
    for copy in (saved, read_structures(tmp_path / "out.dcm")):
        assert get_roles(copy) == get_roles(structures)
        assert (copy["ROI 7"].anatomy, copy["ROI 7"].side) == ("lung", "right")
    observations = pydicom.dcmread(tmp_path / "out.dcm").RTROIObservationsSequence
    expected_types = [*(TYPES | {"CTV": "CTV"}).values(), "ORGAN"]
    assert [each.RTROIInterpretedType for each in observations] == expected_types
    assert list_dciodvfy_errors(tmp_path / "out.dcm") == []


def test_a_file_that_calls_everything_an_organ_says_nothing_of_its_targets(tmp_path):
    types = dict.fromkeys(["GTV50", "Heart-PTV", "Body"], "ORGAN")
    structures = read_structures(write_typed_structures(tmp_path / "rs.dcm", types))
    assert get_roles(structures) == {"GTV50": "GTV", "Heart-PTV": "organ", "Body": "external"}


@pytest.mark.parametrize(
    ("name", "term", "code"),
    [("GTV", "ORGAN", "target_typed_as_organ"), ("Esophagus-PTV", "PTV", "organ_typed_as_target")],
)
def test_a_type_that_contradicts_its_name_gives_a_warning(tmp_path, name, term, code):
    path = write_typed_structures(tmp_path / "rs.dcm", {name: term, "PTV": "PTV"})
    (warning,) = dose_statistics(make_dose(50), path, **EQD2).quality.select_reasons().findings
    assert (warning.code, warning.values["structure"]) == (code, name)


def test_the_types_that_the_first_release_inferred_are_ignored(tmp_path):
    types = {"Esophagus-PTV": "PTV"}
    path = write_typed_structures(tmp_path / "rs.dcm", types, Manufacturer="LungFusion")
    assert read_structures(path)[0].role == "derived"


@pytest.mark.parametrize(
    ("coded_type", "name", "expected"),
    [
        ("SCT^4147007^Mass~^^", "Segment_1", ("GTV", None, None)),
        ("SCT^108369006^Neoplasm~^^", "PTV", ("PTV", None, None)),
        ("SCT^228793007^PTV~^^", "Lung", ("PTV", None, None)),
        ("SRT^T-28000^Lung~SRT^G-A101^Left", "Segment_1", ("organ", "lung", "left")),
        ("SCT^39607008^Lung~^^", "RUL", ("organ", "upper lobe", "right")),
        ("SCT^85756007^Tissue~^^", "GTV", ("GTV", None, None)),
    ],
)
def test_slicers_terminology_classifies_a_segment(tmp_path, coded_type, name, expected):
    image = sitk.Cast(make_dose(1), sitk.sitkUInt8)
    entry = f"General~SCT^123037004^Category~{coded_type}~Regions~SCT^39607008^Lung~^^"
    header = {"ID": "a", "Name": name, "Tags": f"Segmentation.Status:done|TerminologyEntry:{entry}|"}
    for key, value in header.items():
        image.SetMetaData(f"Segment0_{key}", value)
    sitk.WriteImage(image, tmp_path / "a.seg.nrrd")
    (segment,) = read_structures(tmp_path / "a.seg.nrrd")
    assert (segment.role, segment.anatomy, segment.side) == expected
    assert classify_segment_tags({"TerminologyEntry": "~~"}, name).role is None


def test_the_total_agrees_with_the_table_for_an_organ_within_the_ptv():
    organs = [make_box("Esophagus", (3, 3, 30), (1, 1, 0)), make_box("Cord", (1, 1, 9), (13, 0, 0))]
    options = {"alpha_beta": {"Cord": 2}, **EQD2}
    result = dose_statistics(make_dose(50), [make_box("PTV", (20, 20, 1)), *organs], **options)
    from_file = dose_statistics(result.total, organs)
    for name, expected in (("Esophagus", 130), ("Cord", 150)):
        for statistics in (result[name], from_file[name]):
            assert (statistics.min_gy, statistics.max_gy) == pytest.approx((expected, expected))
    assert result.total.EvaluateAtPhysicalPoint((-14, -14, 0)) < 130
