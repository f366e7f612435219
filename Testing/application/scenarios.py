"""Each test is a piece of a user's work, in the real application. `run.py` starts them."""

import os
import time

import ctk
import numpy as np
import qt
import SimpleITK as sitk
import slicer
import user
import vtk
from user import User, get_layer, get_visible_nodes, is_fully_visible, process_events

import dicom_samples
import lungreg

MODULES = ("LungFusion", "PFOFRegistration", "ShapeSimilarity", "SDMTraining")


def export_image(node, directory):
    assert slicer.util.exportNode(node, str(directory / "image.nrrd"))
    return sitk.ReadImage(directory / "image.nrrd")


def compute_coloured_fraction(view):
    pixels = user.capture_slice(view)
    return (np.abs(pixels[..., 0] - pixels[..., 1]) > 90).mean()


class Panels(User):
    def test_they_fit_the_default_width_and_explain_every_input(self):
        dock = slicer.util.findChild(slicer.util.mainWindow(), "PanelDockWidget")
        self.open("LungFusion")
        width = dock.width
        assert width < 450
        long = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLScalarVolumeNode", "A long name " * 12)
        for module in MODULES:
            panel = self.open(module)
            for selector in panel.choices.selectors:
                selector.setCurrentNode(long)
            boxes = panel.parent.findChildren(ctk.ctkCollapsibleButton)
            collapsed_boxes = [box for box in boxes if box.collapsed]
            for box in collapsed_boxes:
                box.collapsed = False
            for task in panel.taskTitles or [""]:
                panel.choices.store(task=task)
                process_events()
                content = panel.controls.content
                assert dock.width <= width, (module, dock.width, width)
                assert content.width <= panel.controls.area.viewport().width, (module, task)
                assert is_fully_visible(panel.applyButton), module
                content.grab().save(f"{user.CONFIG['pictures']}/panel-{module}-{task}.png")
            assert [key for key, w in panel.choices.widgets.items() if not w.toolTip] == []
            for box in collapsed_boxes:
                box.collapsed = True
            guide = slicer.util.getModule(module).helpText.split('href="')[1].split('"')[0]
            assert os.path.isfile(qt.QUrl(guide).toLocalFile())

    def test_cancel(self):
        panel = self.open("PFOFRegistration")
        self.press(panel.exampleButton)
        count = slicer.mrmlScene.GetNumberOfNodes()
        panel.applyButton.click()
        process_events()
        self.press(panel.cancelButton)
        self.assert_verdict("Cancelled")
        assert slicer.mrmlScene.GetNumberOfNodes() == count

    def test_a_segment_does_not_carry_over_to_another_segmentation(self):
        panel = self.open("ShapeSimilarity")
        self.press(panel.exampleButton)
        first, second = panel.choices["target"], panel.choices["source"]
        panel.choices.widgets["targetSegment"].setSelectedSegmentIDs(["Segment_4"])
        assert panel.choices["target"] == (first, "Segment_4")
        self.save_and_reopen()
        first, second = panel.choices["targetNode"], panel.choices["source"]
        assert panel.choices["target"] == (first, "Segment_4")
        self.choose(targetNode=second)
        assert panel.choices["target"] is second

    def test_self_tests_keep_the_window_alive(self):
        ticks, timer = [], qt.QTimer()
        timer.connect("timeout()", lambda: ticks.append(time.monotonic()))
        timer.start(50)
        started = time.monotonic()
        for module in MODULES:
            slicer.selfTests[module]()
        timer.stop()
        assert np.diff([started, *ticks]).max() < 0.2 * (time.monotonic() - started)


class Fusion(User):
    def test_a_fusion_of_loaded_files_survives_reopening(self):
        panel = self.open("LungFusion")
        self.press(panel.exampleButton)
        loaded = self.reload_from_files(panel.choices.getValues("ct", "ventilation", "perfusion"))
        self.choose(**loaded)
        self.press(panel.applyButton)
        self.press(panel.applyButton)
        self.assert_verdict("Good")
        imported = panel.imported
        assert get_visible_nodes("vtkMRMLSegmentationNode") == {imported.segmentation}
        (lobes,) = get_visible_nodes("vtkMRMLModelNode")
        assert user.measure_3d_coverage(lobes) > 0.1
        assert (user.capture_slice("Yellow").std(axis=2) > 25).mean() > 0.04  # tracer, so lung
        view = user.get_table_view()
        assert view.mrmlTableNode() is imported.table
        assert not view.model().flags(view.model().index(0, 2)) & qt.Qt.ItemIsEditable
        assert is_fully_visible(panel.resultView.figures)
        assert {user.get_parent_item(node) for node in imported.nodes.values()} == {user.get_parent_item(lobes)}

        panel.choices.widgets["removeRul"].click()
        panel.choices.widgets["FEV1"].value = 2.5
        self.save_screenshot("fusion")
        before = panel.statusLabel.text, panel.surgery.label.text, panel.resultView.figures.text
        report = panel.renderReport()
        self.show("V/Q ratio")
        assert get_layer("Green") is imported.ratio
        self.save_screenshot("fusion-ratio")
        self.show("Overview")

        self.save_and_reopen()
        assert panel.choices["lobes"] is None
        assert panel.applyButton.enabled
        after = panel.statusLabel.text, panel.surgery.label.text, panel.resultView.figures.text
        assert after == before
        assert panel.renderReport() == report
        assert user.measure_3d_coverage(*get_visible_nodes("vtkMRMLModelNode")) > 0.1
        self.save_screenshot("fusion-reopened")

    def test_corrected_lobes_feed_emphysema_and_two_fusions_are_compared(self):
        panel = self.open("LungFusion")
        self.press(panel.exampleButton)
        self.run_task("lobes")
        self.assert_verdict("Good")
        lobes, figures = panel.imported.segmentation, panel.resultView.figures.text
        assert (user.capture_slice("Yellow").std(axis=2) > 5).mean() > 0.04  # the tinted lobes
        self.save_screenshot("lobes")
        panel.fissures.buttons["rightHorizontal"].click()
        panel.choices["rightHorizontal"].AddControlPoint(*lobes.GetSegmentCenterRAS("Segment_4"))
        process_events(30, lambda: panel.resultView.figures.text not in ("", figures))
        assert panel.currentRun["lobes"] is lobes is panel.choices["lobes"]
        assert panel.resultView.figures.text != figures
        self.save_screenshot("lobes-corrected")

        tables = []
        for _repetition in range(2):
            self.run_task("fuse")
            tables.append(panel.imported.table)
        self.show("Defects")
        assert get_layer("Green") is panel.imported.nodes["mismatch"]
        self.choose(function=tables[1], before=tables[0], after=tables[1])
        self.run_task("emphysema")
        assert panel.imported.result.rows["RUL"].perfusion_percent < 15
        self.save_screenshot("emphysema")
        self.run_task("compare-function")
        assert panel.imported.result.changes["perfusion"]["RUL"].status == "unchanged"
        self.save_and_reopen()
        assert panel.currentRun
        self.save_screenshot("function-change")


class Dicom(User):
    def test_a_fusion_goes_under_its_study_and_another_patient_is_refused(self):
        panel = self.open("LungFusion")
        example = panel.logic.loadExample(3.0, withLobes=True)
        ct, perfusion = (export_image(example[key], self.directory) for key in ("ct", "perfusion"))
        lobes = self.reload_from_files({"lobes": example["lobes"]})["lobes"]
        files = self.directory / "dicom"
        dicom_samples.write_slices(files, ct, SeriesDescription="CT")
        dicom_samples.write_spect(files / "q.dcm", perfusion, SeriesDescription="Q")
        other = {"PatientID": "P7", "PatientName": "Other", "StudyInstanceUID": "2.25.9"}
        other["FrameOfReferenceUID"] = "2.25.10"
        dicom_samples.write_spect(files / "o.dcm", perfusion, SeriesDescription="other", **other)
        raw = {"kind": "TOMO", "SeriesDescription": "raw"}
        dicom_samples.write_spect(files / "r.dcm", perfusion, **raw)
        nodes = {node.GetName().split()[-1]: node for node in self.load_dicom(files)}

        self.choose(ct=nodes["CT"], lobes=lobes, perfusion=nodes["other"])
        self.press(panel.applyButton)
        assert panel.resultTable is None, panel.statusLabel.text
        assert "patient" in panel.statusLabel.text, panel.statusLabel.text
        self.choose(perfusion=nodes["raw"])
        self.press(panel.applyButton)
        assert panel.resultTable is None, panel.statusLabel.text
        assert "projections" in panel.statusLabel.text, panel.statusLabel.text
        self.choose(perfusion=nodes["Q"])
        self.press(panel.applyButton)
        self.assert_verdict("Good")
        for lobe, percent in panel.logic.exampleTruth["perfusion"].items():
            assert abs(panel.imported.result.table.rows[lobe].perfusion_percent - percent) < 2.5
        hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
        run_item = user.get_parent_item(panel.imported.table)
        assert hierarchy.GetItemParent(run_item) == user.get_parent_item(nodes["Q"])
        assert hierarchy.GetItemLevel(hierarchy.GetItemParent(run_item)) == "Study"
        slicer.util.selectModule("Data")
        self.save_screenshot("dicom-hierarchy")

    def test_a_registration_is_exported_as_dicom(self):
        panel = self.open("PFOFRegistration")
        thorax, files = lungreg.Thorax(spacing_mm=4), self.directory / "dicom"
        for phase, name in enumerate(("inhale", "exhale")):
            dicom_samples.write_slices(files, thorax.ct(phase), SeriesDescription=name)
        nodes = {node.GetName().split()[-1]: node for node in self.load_dicom(files)}
        self.choose(fixed=nodes["inhale"], moving=nodes["exhale"])
        self.enable_dicom_output()
        self.press(panel.applyButton)
        self.assert_verdict("Good")
        written = {path.name for path in (self.directory / "register-1").iterdir()}
        assert written >= {"registration.dcm", "transform.h5", "report.html", "run.json"}


class Registration(User):
    def test_misalignment_stands_out_before_and_not_after(self):
        panel = self.open("PFOFRegistration")
        self.press(panel.exampleButton)
        keys = "fixed", "moving", "fixedLandmarks", "movingLandmarks"
        loaded = self.reload_from_files(panel.choices.getValues(*keys))
        self.choose(**loaded)
        self.press(panel.applyButton)
        self.assert_verdict("Good")
        assert not get_visible_nodes("vtkMRMLMarkupsNode")
        assert loaded["fixed"].GetDisplayNode().GetColorNode().GetName() == "Grey"
        assert user.get_table_view().mrmlTableNode() is panel.imported.table
        assert (user.capture_slice("ErrorCoronal").std(axis=2) > 10).mean() > 0.1
        self.save_screenshot("registration")
        for _ in range(2):
            for plane in ("Coronal", "Sagittal"):
                before, after = (compute_coloured_fraction(when + plane) for when in ("Before", "After"))
                assert before > 0.01
                assert after < before / 4
                assert (user.capture_slice("After" + plane).std(axis=2) > 10).mean() < 0.1  # grey
            self.save_and_reopen()
        self.assert_verdict("Good")
        self.run_task("evaluate")
        assert user.get_table_view().mrmlTableNode() is panel.imported.table
        self.save_screenshot("accuracy")
        self.show("Jacobian")
        assert get_layer("Green") is panel.imported.volume
        self.save_screenshot("jacobian")

    def test_a_dose_is_carried_over_and_summed(self):
        panel = self.open("PFOFRegistration")
        thorax = lungreg.Thorax(spacing_mm=4)
        files = {key: str(self.directory / f"{key}.nrrd") for key in ("inhale", "exhale", "dose", "lobes")}
        dose = sitk.SmoothingRecursiveGaussian(sitk.Cast(thorax.organs(1) == 5, sitk.sitkFloat32), 15)
        dose = sitk.Abs(dose)
        lobes = sitk.Threshold(thorax.organs(1), 1, 5)
        for key, image in zip(files, (thorax.ct(0), thorax.ct(1), dose * 60, lobes), strict=True):
            sitk.WriteImage(image, files[key])
        loaded = {key: slicer.util.loadVolume(files[key]) for key in ("inhale", "exhale", "dose")}
        lobes = slicer.util.loadSegmentation(files["lobes"])
        for index, name in enumerate(("LUL", "LLL", "RUL", "RML", "RLL")):
            lobes.GetSegmentation().GetNthSegment(index).SetName(name)
        self.choose(fixed=loaded["inhale"], moving=loaded["exhale"], carried=lobes)
        self.check_nodes("carriedDose", loaded["dose"])
        self.press(panel.applyButton)
        self.assert_verdict("Good", "Check")
        propagated = panel.imported
        assert get_visible_nodes("vtkMRMLSegmentationNode") == {propagated.segmentation}
        self.save_screenshot("carried")
        self.show("Dose")
        assert get_layer("Green") is propagated.nodes["dose"]
        self.save_screenshot("carried-dose")
        self.choose(dosedStructures=propagated.segmentation, ct=loaded["inhale"])
        self.check_nodes("courses", propagated.nodes["dose"])
        self.run_task("dose")
        self.assert_verdict("Good", "Check")
        assert user.is_plot_drawn()
        self.save_screenshot("dose")

    def test_the_tumour_plays(self):
        slicer.util.selectModule("SampleData")
        buttons = slicer.util.getModuleWidget("SampleData").parent.findChildren(qt.QToolButton)
        next(button for button in buttons if button.text == "Simulated 4D CT").click()
        assert slicer.util.selectedModule() == "PFOFRegistration"
        panel = self.panel = slicer.util.getModuleWidget("PFOFRegistration")
        self.wait()
        self.press(panel.applyButton)
        self.assert_verdict("Good")
        browser = panel.imported.browser
        tumour, heights = (browser.GetProxyNode(panel.imported.table.GetNodeReference("LungFusion.tumour")), {})

        def record_height():
            heights[browser.GetSelectedItemNumber()] = tumour.GetPolyData().GetCenter()[2]
            return len(heights) == browser.GetNumberOfItems()

        process_events(60, record_height)
        assert np.ptp(list(heights.values())) > 5
        browser.SetPlaybackActive(False)
        browser.SetSelectedItemNumber(1)
        assert user.measure_3d_coverage(tumour) > 0.001
        assert user.is_plot_drawn()
        self.save_screenshot("series")
        self.save_and_reopen()
        self.assert_verdict("Good")
        assert slicer.app.layoutManager().plotWidget(0).mrmlPlotViewNode().GetPlotChartNode()
        self.show("Ventilation")
        assert get_layer("Green").GetName() == "4D ventilation"
        self.save_screenshot("series-ventilation")


class Shapes(User):
    def assert_target_and_result_in_3d(self):
        self.assert_verdict("Good", "Check")
        assert not get_visible_nodes("vtkMRMLSegmentationNode")
        models = get_visible_nodes("vtkMRMLModelNode")
        assert len(models) == 2
        assert min(map(user.measure_3d_coverage, models)) > 0.03
        assert user.get_table_view().mrmlTableNode() is self.panel.imported.table

    def test_alignment(self):
        panel = self.open("ShapeSimilarity")
        self.press(panel.exampleButton)
        self.save_screenshot("shapes-example")
        loaded = self.reload_from_files(panel.choices.getValues("targetNode", "sourceNode"))
        self.choose(**loaded)
        self.press(panel.applyButton)
        self.assert_target_and_result_in_3d()
        self.save_screenshot("shapes")
        overlap = panel.imported.result.indices.overlap

        loaded["sourceNode"].CreateClosedSurfaceRepresentation()
        surface = slicer.modules.models.logic().AddModel(vtk.vtkPolyData())
        slicer.modules.segmentations.logic().ExportSegmentToRepresentationNode(
            loaded["sourceNode"].GetSegmentation().GetNthSegment(4), surface
        )
        assert slicer.util.saveNode(surface, str(self.directory / "lobe.stl"))
        self.choose(sourceNode=slicer.util.loadModel(str(self.directory / "lobe.stl")))
        lobe = loaded["targetNode"].GetSegmentation().GetNthSegmentID(4)
        panel.choices.widgets["targetSegment"].setSelectedSegmentIDs([lobe])
        self.press(panel.applyButton)
        self.assert_target_and_result_in_3d()
        assert min(overlap, panel.imported.result.indices.overlap) > 0.7

    def test_a_model_is_trained_kept_and_used(self):
        panel = self.open("SDMTraining")
        self.press(panel.exampleButton)
        people = [*self.reload_from_files(dict(enumerate(panel.choices["subjects"]))).values()]
        self.check_nodes("subjects", *people)
        self.choose(fixedNode=people[0], movingNode=people[1])
        self.press(panel.applyButton)
        self.assert_verdict("Good")
        assert user.measure_3d_coverage(*get_visible_nodes("vtkMRMLModelNode")) > 0.08
        assert user.is_plot_drawn()
        self.save_screenshot("training")
        self.save_and_reopen()
        assert len(panel.choices["subjects"]) == 8
        self.run_task("register")
        self.assert_target_and_result_in_3d()
        self.save_screenshot("model-fit")
