"""From a messy export to a tidy table, without an identifier in any output."""

import itertools
import re
import shutil

import numpy as np
import pydicom
import pytest
from pydicom.uid import generate_uid

from dicom_samples import (
    assert_images_equal,
    make_dataset,
    make_random_image,
    make_square_contours,
    write_slices,
    write_spect,
    write_structure_set,
    write_test_dicom,
)
from dose_samples import write_plan_dose
from lungreg import InputError, build_inventory, read_dose, read_image, read_phases, run_batch
from lungreg.batch.case_list import parse_row_values, read_cases
from lungreg.cli.main import main
from lungreg.commands import TASKS
from lungreg.inventory.references import resolve_references
from lungreg.io.dicom import catalogue
from lungreg.io.paths import walk_files
from support import read_csv

IDENTIFIERS = "ROSSI", "Huber", "70123", "88456", "2024", "Boost"
ROSSI = {"PatientName": "ROSSI^Maria", "PatientID": "70123"}
HUBER = {"PatientName": "Huber^Karl", "PatientID": "88456"}


def create_session(patient, date):
    return patient | {"StudyDate": date, "FrameOfReferenceUID": generate_uid(), "StudyInstanceUID": generate_uid()}


def write_treatment(directory, session, gray, heart_name, plan_uid=None):
    """A planning CT with its contours, plan and dose. It returns the contours' file."""
    write_slices(directory / "CT", make_random_image(), SeriesDescription=f"Thorax {session['PatientName']}", **session)
    regions = {name: make_square_contours(3, (-2, 0, 2)) for name in (heart_name, "PTV")}
    file = write_structure_set(directory / "RS.dcm", regions, **session)
    contours = pydicom.dcmread(file)
    for region in contours.StructureSetROISequence:
        region.ReferencedFrameOfReferenceUID = session["FrameOfReferenceUID"]
    contours.save_as(file)
    plan_uid = plan_uid or generate_uid()
    write_test_dicom(
        directory / "plans" / "RP.dcm",
        "RTPLAN",
        SOPInstanceUID=plan_uid,
        RTPlanLabel="Boost",
        FractionGroupSequence=[make_dataset(FractionGroupNumber=1, NumberOfFractionsPlanned=5)],
        ReferencedStructureSetSequence=[make_dataset(ReferencedSOPInstanceUID=contours.SOPInstanceUID)],
        **session,
    )
    write_plan_dose(directory / f"RD.{session['PatientName']}.dcm", gray, plans=[plan_uid], **session)
    write_plan_dose(directory / "beam.dcm", gray / 2, "BEAM", plans=[plan_uid], beams=[1], **session)
    return file


def list_inputs(inventory, task):
    return [row["notes"] for row in inventory.cases if row["task"] == task]


def assert_no_identifier(directory, root):
    for file in filter(lambda path: path.suffix in (".csv", ".json", ".html"), directory.rglob("*")):
        text = file.read_text("utf-8").replace(str(root), "")
        words = set(re.findall(r"[A-Za-z]+|(?<![\w.+/])\d+(?![\w.+/])", re.sub(r"base64,[^\"]*", "", text)))
        assert not words & set(IDENTIFIERS), file


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Two patients, one plan UID for both, a duplicate, a misfiled dose and stray files."""
    root = tmp_path_factory.mktemp("cohort") / "export; new"
    write_treatment(root / "Huber Karl", create_session(HUBER, "20240301"), 20, "HEART", "2.25.9")
    write_treatment(root / "ROSSI_70123/2024", create_session(ROSSI, "20240110"), 30, "Herz", "2.25.9")
    write_treatment(root / "ROSSI_70123/again", create_session(ROSSI, "20241110"), 40, "Cor")
    shutil.copytree(root / "Huber Karl/CT", root / "copy of Huber")
    shutil.move(root / "ROSSI_70123/again/RD.ROSSI^Maria.dcm", root / "Huber Karl")
    (root / "ROSSI.txt").write_text("notes")
    return root


def test_an_export_becomes_a_tidy_table_without_identifiers(export, tmp_path, capsys):
    assert main(["inventory", str(export), "--tasks", "dose", "-o", str(tmp_path / "list")]) == 0
    assert read_csv(tmp_path / "list/names.csv")[1:4] == [
        ["Cor", "Cor", "1"],
        ["Heart", "HEART", "1"],
        ["Heart", "Herz", "1"],
    ]
    names = tmp_path / "names.csv"
    names.write_text((tmp_path / "list/names.csv").read_text().replace("Cor,Cor", "Heart,Cor"))
    for _ in ("run", "resumed"):
        summary = run_batch(tmp_path / "list/cases.csv", tmp_path / "out", names=names)
        assert summary.column("Status") == ["done"] * 3, summary.column("Message")
        assert summary.columns[5:] == ("Verdict", "Note")
        header, *lines = read_csv(tmp_path / "out/results.csv")
        rows = [dict(zip(header, line, strict=True)) for line in lines]
        assert len({(row["Case"], row["Structure"], row["Metric"]) for row in rows}) == len(rows) == 3 * 2 * 11
        means = [row for row in rows if (row["Structure"], row["Metric"], row["Unit"]) == ("Heart", "Mean", "Gy")]
        assert [float(row["Value"]) for row in means] == pytest.approx([20, 30, 40])
        assert [row["Name in file"] for row in means] == ["HEART", "Herz", "Cor"]
    assert_no_identifier(tmp_path, export)
    assert "ROSSI" not in capsys.readouterr().out


def test_identifiers_appear_on_request(export):
    hidden, shown = build_inventory(export), build_inventory(export, identifiers=True)
    assert shown.patients.column("name") == ["Huber Karl", "ROSSI Maria"]
    doses = [row for row in shown.series if row["Kind"] == "dose" and row["Details"].startswith("plan")]
    assert [(row["Date"], row["Day"], row["Label"]) for row in doses[1:]] == [
        ("2024-01-10", 0, "Boost"),
        ("2024-11-10", 305, "Boost"),
    ]
    assert hidden.cases.rows == shown.cases.rows
    assert hidden.quality.verdict == "good"
    assert list_inputs(hidden, "register") == ["fixed P002-6; moving P002-1; structures P002-2; dose P002-4"]


def test_a_constraint_column_uses_the_batch_name_table(export, tmp_path):
    build_inventory(export, tasks=["dose"]).save(tmp_path)
    header, *_, last = (tmp_path / "cases.csv").read_text().splitlines()
    (tmp_path / "cases.csv").write_text(f"{header},constraints,error_bound\n{last},limits.csv,1\n")
    (tmp_path / "limits.csv").write_text("structure,metric,limit\nHeart,Dmean,80 Gy EQD2\n")
    (tmp_path / "ours.csv").write_text("Heart,Cor\n")
    run_batch(tmp_path / "cases.csv", tmp_path / "out", names=tmp_path / "ours.csv")
    rows = {row[3]: row[4:9] for row in read_csv(tmp_path / "out/results.csv") if row[2] == "Heart"}
    unit, *values, status = rows["Dmean, limit <= 80"]
    assert (unit, status, list(map(float, values))) == ("Gy EQD2", "fail", pytest.approx([88] * 3))
    assert list(map(float, rows["Mean"][1:4])) == pytest.approx([88] * 3)


def test_a_changed_export_gives_errors_without_paths(export, tmp_path):
    root = shutil.copytree(export, tmp_path / "export")
    build_inventory(root, tasks=["dose"]).save(tmp_path / "results/list")
    (root / "Huber Karl/RS.dcm").unlink()
    dose = root / "ROSSI_70123/2024/RD.ROSSI^Maria.dcm"
    dose.write_bytes(dose.read_bytes()[:-100])
    (root / "ROSSI_70123/again").rename(root / "moved")
    summary = run_batch(tmp_path / "results/list/cases.csv", tmp_path / "results/out")
    assert summary.column("Status") == ["error", "error", "done"]
    assert "run inventory again" in summary.column("Message")[0]
    assert "truncated" in summary.column("Message")[1]
    assert_no_identifier(tmp_path / "results", root)


def test_a_case_of_a_flat_export_reads_only_its_patient(tmp_path, monkeypatch):
    """Both plans have one UID, as after careless anonymization, and different fraction counts."""
    root = tmp_path / "export"
    root.mkdir()
    for patient, fraction_count in ((HUBER, 5), (ROSSI, 10)):
        directory = tmp_path / "patients" / patient["PatientID"]
        write_treatment(directory, create_session(patient, "20240301"), 30, "Heart", "2.25.9")
        plan = pydicom.dcmread(directory / "plans/RP.dcm")
        plan.FractionGroupSequence[0].NumberOfFractionsPlanned = fraction_count
        plan.save_as(directory / "plans/RP.dcm")
        for index, file in enumerate(walk_files(directory)):
            shutil.copy(file, root / f"{patient['PatientID']} {index}.dcm")
    build_inventory(root).save(tmp_path / "results/list")
    cases = tmp_path / "results/list/cases.csv"
    header, *lines = cases.read_text().splitlines()
    cases.write_text("\n".join([f"{header},quantity", *(f"{line},EQD2" for line in lines)]))

    patient_ids, read_headers = [], catalogue.read_headers

    def record_patient(file):
        patient_ids.append(file.name.split()[0])
        return read_headers(file)

    monkeypatch.setattr(catalogue, "read_headers", record_patient)
    for expected_ids in (["70123", "88456"], []):  # the second run resumes
        patient_ids.clear()
        summary = run_batch(cases, tmp_path / "results/out")
        assert summary.column("Status") == ["done"] * 2, summary.column("Message")
        assert [patient_id for patient_id, _ in itertools.groupby(patient_ids)] == expected_ids
    rows = read_csv(tmp_path / "results/out/results.csv")
    means_gy = [float(row[5]) for row in rows if row[2:4] == ["Heart", "Mean"]]
    assert means_gy == pytest.approx([30 * (3 + 3) / 5, 30 * (6 + 3) / 5])
    assert_no_identifier(tmp_path / "results", root)


def test_every_kind_of_case_resolves_to_its_series_in_a_flat_directory(tmp_path):
    root, planning = tmp_path / "export", create_session(ROSSI, "20240110")
    write_treatment(tmp_path / "plan", planning, 30, "Heart")
    shutil.copytree(tmp_path / "plan", root)
    for percent in (0, 50):
        write_slices(root, make_random_image(seed=percent), NominalPercentageOfRespiratoryPhase=percent, **planning)
    for date in ("20240120", "20240122"):
        write_slices(root, make_random_image(), SeriesDescription="CBCT", **create_session(ROSSI, date))
    write_slices(root, make_random_image(seed=1), **create_session(ROSSI, "20240901"))
    hybrid = create_session(HUBER, "20240301")
    write_slices(root, make_random_image(seed=2), **create_session(HUBER, "20240220"))
    write_slices(root, make_random_image(seed=3), **hybrid)
    for seed, description in enumerate(("Lung Perf IRAC", "Lung Perf IRNC", "Lung Vent")):
        write_spect(root / f"{seed}.dcm", make_random_image(low=0, seed=seed), SeriesDescription=description, **hybrid)

    inventory = build_inventory(root)
    assert inventory.quality.verdict == "good"
    inventory.save(tmp_path / "list")
    _, cases = read_cases(tmp_path / "list/cases.csv", {name for task in TASKS.values() for name in task.options})
    values = {case.task: parse_row_values(TASKS[case.task], case.cells, tmp_path) for case in cases}
    assert sorted(case.task for case in cases) == ["accumulate", "dose", "fuse", "register", "track"]

    def resolve(task, column):
        references = np.ravel(values[task][column]).tolist()
        return [resolve_references(references)[reference].path for reference in references]

    expected_seeds = {("register", "fixed"): 1, ("register", "moving"): 0, ("fuse", "ct"): 2, ("fuse", "spect_ct"): 3}
    for key, seed in expected_seeds.items():
        assert_images_equal(read_image(*resolve(*key)), make_random_image(seed=seed))
    assert_images_equal(read_image(*resolve("fuse", "perfusion")), make_random_image(low=0))
    assert read_phases(resolve("track", "phases")).names == ["0%", "50%"]
    assert len(set(resolve("accumulate", "fraction_scans"))) == 2
    assert read_dose(*resolve("accumulate", "dose")).array.max() == pytest.approx(30)


def test_what_is_ambiguous_or_damaged_is_named_and_gives_no_case(tmp_path):
    session = create_session(ROSSI, "20240110")
    contours = write_treatment(tmp_path, session, 30, "Heart Rossi")
    (tmp_path / "plans/RP.dcm").unlink()
    second = pydicom.dcmread(contours)
    second.SOPInstanceUID = generate_uid()
    second.save_as(tmp_path / "RS2.dcm")
    write_slices(tmp_path / "gap", make_random_image(), **create_session(ROSSI, "20240601"))[2].write_bytes(b"")
    (tmp_path / "cut.dcm").write_bytes(contours.read_bytes()[:-9])
    write_spect(tmp_path / "nm.dcm", make_random_image(low=0), **session | {"PatientName": "Rossi^Anna"})
    inventory = build_inventory(tmp_path)
    codes = "files_damaged series_unusable names_differ structures_unresolved tracer_unresolved other_files"
    assert inventory.quality.codes == tuple(f"inventory_{code}" for code in codes.split())
    assert (inventory.cases.rows, inventory.names.column("alias")) == ((), ["PTV"])


@pytest.mark.parametrize(
    ("tags", "case_counts"),
    [
        ({"PatientBirthDate": "19600101"}, [0, 0]),
        ({"PatientName": "Huber"}, [0, 0]),
        ({"PatientName": "maria róssi"}, [1]),
    ],
)
def test_one_id_is_two_patients_only_with_another_birth_date_or_name(tmp_path, tags, case_counts):
    for date, extra in (("20240110", {"PatientBirthDate": "19500101"}), ("20240610", tags)):
        write_slices(tmp_path, make_random_image(), **create_session(ROSSI, date) | extra)
    assert build_inventory(tmp_path).patients.column("cases") == case_counts


def test_a_course_without_its_plan_is_listed_with_an_empty_fraction_count(tmp_path):
    write_treatment(tmp_path, create_session(ROSSI, "20240110"), 30, "Heart")
    (tmp_path / "plans/RP.dcm").unlink()
    write_slices(tmp_path, make_random_image(), SeriesDescription="CBCT", **create_session(ROSSI, "20240120"))
    inventory = build_inventory(tmp_path)
    assert inventory.cases.column("task") == ["dose", "accumulate"]
    assert (inventory.cases.column("fractions"), inventory.quality.codes) == (
        ["", ""],
        ("inventory_fractions_missing",),
    )


def test_a_directory_without_dicom_is_refused(tmp_path):
    with pytest.raises(InputError, match="no readable DICOM"):
        build_inventory(tmp_path)


def test_offered_series_show_date_and_plan_label_only_in_the_private_message(export):
    with pytest.raises(InputError, match='of 2024-01-10 for plan "Boost"') as caught:
        read_dose(export / "ROSSI_70123/2024")
    assert not re.search("2024-|Boost", caught.value.public_message)
