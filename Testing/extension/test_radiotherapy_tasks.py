"""A course, constraints, gating, commissioning and the inventory, from the panel's rows to a reopened scene."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import lungreg
from dicom_samples import write_slices
from dose_samples import make_box, make_dose
from extension import nodes
from extension.dicom_module import Database
from extension.test_runs import add_ramp, add_shift, apply_and_wait, get_slice_position, get_status
from support import read_csv, save_screenshot, wait_for_job

CONSTRAINTS = "Structure,Metric,Limit\nHeart,Mean,<= 50 Gy\nCord,Dmax,<= 20 Gy\n"


@pytest.fixture
def panel(open_panel):
    return open_panel("PFOFRegistration")


@pytest.fixture(scope="module")
def chest():
    return lungreg.Thorax(spacing_mm=6)


def export_run(panel, parent):
    """Return the directory that Export writes."""
    panel.exportRun(parent)
    wait_for_job(panel)
    (directory,) = parent.iterdir()
    return directory


def save_panel(panel, name):
    panel.controls.area.setMinimumSize(240, 640)
    save_screenshot(panel, name)


def select_first_run(panel):
    panel.selectRun(panel.listRuns()[0])
    return get_status(panel)


def get_column(table, heading):
    headings = list(map(table.GetColumnName, range(table.GetNumberOfColumns())))
    return [row[headings.index(heading)] for row in nodes.get_cells(table)]


def click_row(index):
    from LungFusionLib.scene.locations import jumpToRow

    jumpToRow(nodes.get_displayed_table(), index)
    return get_slice_position()


def test_the_example_course_is_accumulated_shown_reopened_and_exported(panel, tmp_path):
    from LungFusionLib.scene.inputs import readLinearMapping, readVolume
    from LungFusionLib.scene.outputs import writeVolume
    from standin.viewers import capture_view

    panel.choices.store(task="accumulate")
    assert not panel.applyButton.enabled
    panel.course.loadExample(spacingMm=4.0)
    wait_for_job(panel)
    # Two of the four scans, in the reverse order of treatment.
    late_scan, early_scan = panel.choices["fractionScans"][3], panel.choices["fractionScans"][0]
    late_scan.SetName("CBCT 1")
    early_scan.SetName("CBCT 2")
    panel.choices.store(fractionScans=[early_scan, late_scan], fractionNumbers="16 1")
    match = early_scan.GetParentTransformNode()
    planned_dose = readVolume(panel.choices["plannedDose"][0], "It")
    moved_dose = planned_dose.transform(readLinearMapping(match, "It").linear)
    recalculated = writeVolume(moved_dose.with_values(1.1 * moved_dose.array), "recalculated")
    recalculated.SetAndObserveTransformNodeID(match.GetID())
    panel.logic.setDoseFacts(recalculated, unit="Gy")
    panel.choices.store(recalculatedDoses=[recalculated])
    verdict = apply_and_wait(panel)
    assert "first differs from the plan's at fraction 16" in verdict
    save_panel(panel, "course")
    imported = panel.imported
    assert [(scan.fraction, scan.position) for scan in imported.result.scans] == [(n, "registration") for n in (1, 16)]
    assert np.abs([scan.set_up_error_mm for scan in imported.result.scans]).max() < 3  # the couch has corrected them
    assert [scan.is_recalculated for scan in imported.result.scans] == [True, False]
    expected_gy = 1.1 * imported.result.planned["GTV"].mean_gy
    assert imported.result.scans[0].trends["GTV"].mean_gy == pytest.approx(expected_gy, rel=0.01)
    assert nodes.get_displayed_table() is imported.nodes["comparison"]
    accumulated, planned = map(imported.chart.GetNthPlotSeriesNode, (0, 1))
    assert (planned.GetColor(), planned.GetLineStyle()) == (accumulated.GetColor(), planned.LineStyleDash)
    statistics = panel.logic.dose(imported.volume, panel.choices["plannedStructures"], show=False).result
    assert statistics["CTV"].range("D95") == pytest.approx(imported.result.statistics["CTV"].range("D95"), abs=0.05)
    volume_ml = imported.result.scans[1].structures["GTV"].volume_ml
    mean_gy = imported.result.statistics["GTV"].mean_gy

    nodes.save_and_reload(tmp_path)
    assert select_first_run(panel) == verdict
    nodes.show_output(panel, "Fraction 16: CBCT 1")
    scan, (contours,) = nodes.get_layer("Red", "Background"), nodes.get_visible_nodes("Segmentation")
    assert (scan.GetName(), contours.GetParentTransformNode()) == ("CBCT 1", scan.GetParentTransformNode())
    save_screenshot(capture_view("Red"), "course_scan")
    centre = nodes.to_moving(scan.GetParentTransformNode(), np.array([get_slice_position()]))[0]
    tumour = slicer.util.arrayFromSegmentBinaryLabelmap(contours, contours.GetSegmentation().GetNthSegmentID(0), scan)
    assert tumour[nodes.export_image(scan).TransformPhysicalPointToIndex(centre.tolist())[2]].any()
    assert tumour.sum() * np.prod(scan.GetSpacing()) / 1000 == pytest.approx(volume_ml, rel=0.02)
    assert np.median(slicer.util.arrayFromVolume(scan)[tumour > 0]) > -400
    nodes.show_output(panel, "Volume trend")
    summary = dict(row[:2] for row in read_csv(export_run(panel, tmp_path / "export") / "summary.csv"))
    assert float(summary["GTV: Mean (Gy)"]) == pytest.approx(mean_gy, abs=0.05)
    scan.SetAndObserveTransformNodeID(None)
    assert "the transform of CBCT 1 has changed" in get_status(panel)


def test_scans_and_recalculated_doses_are_read_in_their_own_coordinates(panel):
    from LungFusionLib.scene import course

    plan, first, second, dose = (nodes.add_volume(make_dose(2), name) for name in ("plan", "first", "second", "dose"))
    shift, other_shift = add_shift(0, 0, 5), add_shift(7, 0, 0)
    for node in (second, dose):
        node.SetAndObserveTransformNodeID(shift.GetID())
    expected = course.readUntransformedVolume(first, "It").grid.to_world
    missing, (volume,) = course.readRecalculatedDoses([first, second], [dose])
    assert missing is None
    np.testing.assert_allclose(volume.grid.to_world, expected, atol=1e-6)
    positions = course.readPositions(plan, [first, second], [other_shift, None])
    np.testing.assert_allclose([each.linear[:3, 3] for each in positions], [(-7, 0, 0), (0, 0, -5)])

    with pytest.raises(lungreg.InputError, match="second is under another transform"):
        course.readPositions(plan, [first, second], [None, other_shift])
    with pytest.raises(lungreg.InputError, match="1 transforms for 2 scans"):
        course.readPositions(plan, [first, second], [shift])
    with pytest.raises(lungreg.InputError, match="transform of exactly one scan"):
        course.readRecalculatedDoses([second], [first])
    other_shift.SetNodeReferenceID(other_shift.GetFixedNodeReferenceRole(), first.GetID())
    with pytest.raises(lungreg.InputError, match=r"The fixed volume of .* is not plan"):
        course.readPositions(plan, [first], [other_shift])
    with pytest.raises(lungreg.InputError, match="defines the treatment room"):
        panel.logic.accumulate(second, [first], dose=dose, structures=None)


def test_a_dicom_scan_under_its_match_keeps_its_date_and_frame(scene, tmp_path, monkeypatch):
    from LungFusionLib.scene.course import readUntransformedVolume
    from lungreg.core.provenance import UNKNOWN
    from lungreg.course.scans import list_scans

    files = write_slices(tmp_path, make_dose(0), AcquisitionDate="20200113", FrameOfReferenceUID="2.25.7")
    monkeypatch.setattr(slicer, "dicomDatabase", database := Database(), raising=False)
    database.insert(*files)
    node = add_ramp(make_dose(0), "CBCT")
    node.SetAttribute("DICOM.instanceUIDs", " ".join(header.SOPInstanceUID for header in database.headers.values()))
    node.SetAndObserveTransformNodeID(add_shift(0, 0, 5).GetID())
    (scan,) = list_scans([readUntransformedVolume(node, "It")], UNKNOWN)
    assert (scan.acquired.date().isoformat(), scan.provenance.frame) == ("2020-01-13", "2.25.7")


@pytest.mark.parametrize("source", ["file", "node"])
def test_constraints_with_recovery_jump_to_a_failure_and_expire_with_their_table(panel, tmp_path, source):
    from LungFusionLib.scene.shapes import writeSegments

    (path := tmp_path / "limits.csv").write_text(CONSTRAINTS)
    table = slicer.modules.tables.logic().AddTable(str(path)) if source == "node" else None
    contours = writeSegments([make_box("Heart"), make_box("Cord", 4, (12, -8, 20))], "contours")
    doses = [nodes.add_volume(make_dose(30), "earlier"), nodes.add_volume(make_dose(12), "new")]
    for dose in doses:
        panel.logic.setDoseFacts(dose, unit="Gy")
    panel.choices.store(task="dose", courses=doses, dosedStructures=contours, quantity="EQD2", fractions="15 6")
    panel.choices.store(constraints=table, constraintsFile="" if table else path)
    panel.choices.store(recovery="Cord = 50%/0", newFractions=5)
    verdict = apply_and_wait(panel)
    assert panel.currentRun, verdict
    save_panel(panel, "constraints")

    nodes.save_and_reload(tmp_path)
    assert select_first_run(panel) == verdict
    shown = nodes.get_displayed_table()
    assert get_column(shown, "Status") == ["pass", "fail"]
    assert list(map(float, get_column(shown, "Value"))) == pytest.approx([42, 27])  # 2 Gy in each fraction
    assert np.abs(click_row(1) - (12, -8, 20)).max() <= 4
    assert len(read_csv(export_run(panel, tmp_path / "export") / "dose_constraints.csv")) == 3

    if source == "node":
        panel.choices["constraints"].SetCellText(1, 2, "<= 45 Gy")
    else:
        path.write_text(CONSTRAINTS.replace("20", "45"))
        panel.enter()
    assert get_status(panel).startswith("Out of date")
    apply_and_wait(panel)
    assert get_column(nodes.get_displayed_table(), "Status") == ["pass", "pass"]
    panel.choices.store(constraints=panel.resultTable, constraintsFile=path)
    assert "are both given" in apply_and_wait(panel)


def test_the_gating_window_and_the_errors_reach_the_itv_and_the_margin(panel, chest, tmp_path):
    phases = [nodes.add_volume(chest.ct(depth), f"CT {25 * i}%") for i, depth in enumerate((0, 0.6, 1, 0.5))]
    tumour = nodes.add_segmentation(chest.organs(0) == lungreg.Organ.TUMOUR, "tumour", ["GTV"])
    panel.choices.store(task="track", phases=phases, structures=tumour, reference=0, zones=True)
    panel.choices.store(gatingWindow="25% to 75%", systematicErrorMm="2", randomErrorMm="3 3 4", isodosePercent="80")
    verdict, result = apply_and_wait(panel), panel.imported.result
    save_panel(panel, "gating")
    assert (result.gating_window.indices, result.gating_window.duty_cycle_percent) == ((1, 2, 3), 75)
    assert result.call.settings["isodose_percent"] == 80

    nodes.save_and_reload(tmp_path)
    assert select_first_run(panel) == verdict
    nodes.show_output(panel, "Gating windows, best")
    assert get_column(nodes.get_displayed_table(), "Phases") == ["1", "2", "3", "4"]
    nodes.show_output(panel, "Mid-position margins")
    nodes.show_output(panel, "Mid-position")
    assert "4D mid-position PTV" in {node.GetName() for node in nodes.get_visible_nodes("Segmentation")}
    panel.choices.store(gatingWindow="10% to 20%")
    assert '"Gating window" has changed' in get_status(panel)
    assert "In this panel: Gating window" in apply_and_wait(panel)


def test_commissioning_makes_the_cases_then_scores_files_and_nodes(panel, chest, tmp_path):
    panel.choices.store(task="commission", commissioningCt=nodes.add_volume(chest.ct(0), "CT"))
    assert "In this panel: Write into" in apply_and_wait(panel)
    panel.choices.store(outputDirectory=tmp_path)
    assert apply_and_wait(panel).startswith("Good")
    save_panel(panel, "commission_make")
    cases, directory = panel.imported.result, tmp_path / "commission-1"
    assert str(directory) in panel.directoryLabel.text
    assert len(list((directory / "dicom").iterdir())) == 5

    panel.choices.store(commissioningStep="score", registrationsPath=directory / "truth", outputDirectory="")
    assert get_status(panel).startswith("Out of date")
    assert apply_and_wait(panel).startswith("Good")
    assert set(get_column(nodes.get_displayed_table(), "Result")) == {"pass"}

    transforms = {"translationTransform": cases["translation"].transform, "localTransform": sitk.Euler3DTransform()}
    panel.choices.store(registrationsPath="", **{key: nodes.add_transform(t) for key, t in transforms.items()})
    verdict, score = apply_and_wait(panel), panel.imported.result.scores[1]
    save_panel(panel, "commission_score")
    nodes.save_and_reload(tmp_path)
    assert get_status(panel) == verdict
    assert get_column(nodes.get_displayed_table(), "Result") == ["pass", "pass", "fail", "fail"]
    position = list(map(float, score.regions["Lungs"].largest_error_position))
    np.testing.assert_allclose(click_row(3), cases["local"].transform.TransformPoint(position), atol=0.01)
    assert (export_run(panel, tmp_path / "export") / "scores.csv").is_file()


def test_the_inventory_shows_its_tables_and_writes_a_list_for_a_batch(panel, chest, tmp_path):
    export = tmp_path / "export"
    for percent in (0, 50):
        write_slices(export / "4dct", chest.ct(percent / 50), NominalPercentageOfRespiratoryPhase=percent)
    panel.choices.store(task="inventory", export=export, outputDirectory=export)
    verdict = apply_and_wait(panel)
    assert verdict == "Good."
    save_panel(panel, "inventory")
    assert read_csv(export / "inventory-1" / "cases.csv")[1][1] == "track"

    nodes.save_and_reload(tmp_path)
    assert select_first_run(panel) == verdict
    assert get_column(nodes.get_displayed_table(), "Patient") == ["P001"]
    nodes.show_output(panel, "Cases")
    assert get_column(nodes.get_displayed_table(), "task") == ["track"]
    assert read_csv(export_run(panel, tmp_path / "again") / "cases.csv") == read_csv(export / "inventory-1/cases.csv")
    write_slices(export / "later", chest.ct(0))
    panel.enter()
    assert '"DICOM export" has changed' in get_status(panel)


def test_carry_in_the_console_gives_the_verdict_of_the_task_or_refuses(panel, chest):
    from LungFusionLib.scene.inputs import readSegments
    from LungFusionLib.worker import client

    fixed, moving = (nodes.add_volume(chest.ct(phase), str(phase)) for phase in (0, 1))
    contours = nodes.add_segmentation(chest.organs(1) == lungreg.Organ.TUMOUR, "contours", ["GTV"])
    result = panel.logic.register(fixed, moving, structures=contours, show=False).result
    (propagated,) = result.carry(readSegments(contours, "It"))
    assert propagated.quality.figures["error_bound_mm"] == result.structures[0].quality.figures["error_bound_mm"]
    client.worker.stop()
    with pytest.raises(lungreg.LungregError, match="no longer has this registration's scans"):
        result.carry(readSegments(contours, "It"))


def test_structures_of_different_spacings_keep_their_volumes_in_one_node(scene):
    """As an RTSTRUCT gives them: a small structure has finer voxels than the organ around it."""
    from LungFusionLib.scene.inputs import readSegments
    from LungFusionLib.scene.shapes import writeSegments
    from lungreg.core.grid import Grid
    from lungreg.core.volume import Volume

    def create_cube(name, count, spacing_mm, centre):
        grid = Grid.from_centre((count,) * 3, spacing_mm * np.eye(3), centre)
        return lungreg.Structure(name, Volume(np.ones(grid.shape, bool), grid))

    structures = [create_cube("GTV", 8, 0.5, (30, 20, 10)), create_cube("Lung", 20, 2, (20, 10, 0))]
    for actual, expected in zip(readSegments(writeSegments(structures, "It"), "It"), structures, strict=True):
        assert actual.volume_ml == pytest.approx(expected.volume_ml)
        np.testing.assert_allclose(actual.mask.grid.centre, expected.mask.grid.centre, atol=0.5)
