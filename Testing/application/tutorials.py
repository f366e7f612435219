"""The manual's tutorials, by their steps for Slicer, on files that come through the DICOM module.

Only SlicerRT loads an RTSTRUCT, so contours are converted and dragged in, as the manual says.
"""

import csv

import numpy as np
import slicer
import user
from user import User, get_visible_nodes, process_events

import lungreg


class Tutorials(User):
    def sample(self, job):
        """As `lungreg sample` writes it. Gives the truth."""
        from LungFusionLib.jobs import blocking
        from LungFusionLib.scene.tasks import runTask

        self.clinic = self.directory / "clinic"
        blocking(runTask)("sample", job=job, spacingMm=4.0, folder=self.clinic)
        with open(self.clinic / "summary.csv", encoding="utf-8-sig") as file:
            return dict(csv.reader(file))

    def load_contours(self, file):
        converted = self.directory / f"{file.parent.name} contours.seg.nrrd"
        lungreg.write_structures(lungreg.read_structures(file), converted)
        return slicer.util.loadSegmentation(str(converted))

    def load_scans(self):
        """By the first of the sample's files that each node was loaded from."""
        files = {}
        for node in self.load_dicom(self.clinic):
            uid = node.GetAttribute("DICOM.instanceUIDs").split()[0]
            files[slicer.dicomDatabase.fileForInstance(uid)] = node
        return lambda part: [files[name] for name in sorted(files) if part in name]

    def list_written_files(self, run):
        return {path.name for path in (self.directory / run).iterdir()}

    def test_planning(self):
        truth, loaded = self.sample("planning"), self.load_scans()
        panel = self.open("PFOFRegistration")
        self.check_nodes("phases", *loaded("4dct"))
        self.check_nodes("doses", *loaded("rtdose"))
        self.choose(structures=self.load_contours(self.clinic / "rtstruct.dcm"))
        panel.choices.widgets["reference"].value = 5
        panel.choices.widgets["marginMm"].text = "5"
        panel.choices.widgets["average"].click()
        self.enable_dicom_output()
        self.run_task("track")
        self.assert_verdict("Good")
        travel = np.ptp(panel.imported.result.paths.shifts("GTV")[:, 2])
        assert abs(travel - float(truth["True GTV range, head-foot (mm)"])) < 2
        assert 52 < np.nanmax(slicer.util.arrayFromVolume(panel.imported.dose)) < 62
        assert self.list_written_files("track-1") >= {"average_ct", "itv.dcm", "dose.dcm", "report.html"}
        planned = lungreg.read_structures(self.directory / "track-1" / "average_structures.dcm")
        assert planned["GTV PTV"].volume_ml > planned["GTV ITV"].volume_ml > 20
        assert panel.imported.browser.GetPlaybackActive()
        panel.imported.browser.SetPlaybackActive(False)
        self.save_screenshot("tutorial-planning")

    def test_planning_on_a_sequence(self):
        """The DICOM module may load the phases as one sequence, which takes the volumes' attributes."""
        self.sample("planning")
        phases = self.load_scans()("4dct")[4:6]
        sequence, browser = (
            slicer.mrmlScene.AddNewNodeByClass(f"vtkMRMLSequence{kind}Node", "4D CT") for kind in ("", "Browser")
        )
        for index, volume in enumerate(phases):
            sequence.SetDataNodeAtValue(volume, str(index))
            slicer.mrmlScene.RemoveNode(volume)
        browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
        contours = self.load_contours(self.clinic / "rtstruct.dcm")
        contours.SetReferenceImageGeometryParameterFromVolumeNode(browser.GetProxyNode(sequence))
        panel = self.open("PFOFRegistration")
        self.check_nodes("phases", sequence)
        self.choose(structures=contours)
        self.enable_dicom_output()
        self.run_task("track")
        assert "give that phase as reference" in panel.statusLabel.text
        panel.choices.widgets["reference"].value = 1
        self.press(panel.applyButton)
        self.assert_verdict("Good")
        assert panel.imported.browser is browser
        assert self.list_written_files("track-1") >= {"registration_00.dcm", "structures_00.dcm", "itv.dcm"}

    def test_reirradiation(self):
        truth, loaded = self.sample("reirradiation"), self.load_scans()
        panel = self.open("PFOFRegistration")
        (new,), (old,) = loaded("new/ct"), loaded("old/ct")
        self.choose(fixed=new, moving=old)
        self.check_nodes("carriedDose", *loaded("old/rtdose"))
        self.enable_dicom_output()
        self.run_task("register")
        self.assert_verdict("Good")
        propagated = panel.imported.nodes["dose"]
        assert self.list_written_files("register-1") >= {"dose.dcm", "registration.dcm"}

        for role, course in (("fixed", "new"), ("moving", "old")):
            points = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", course)
            for point in lungreg.read_landmarks(self.clinic / f"{course}_points.csv"):
                points.AddControlPoint(*(point * (-1, -1, 1)).tolist())
            contours = self.load_contours(self.clinic / course / "rtstruct.dcm")
            self.choose(**{f"{role}Landmarks": points, f"{role}Structures": contours})
        self.run_task("evaluate")
        self.assert_verdict("Check")  # the two tumours have no partner
        assert panel.imported.result.landmarks.errors.mean() < 1.2
        assert "Dice" in panel.renderReport()

        self.check_nodes("courses", propagated, *loaded("new/rtdose"))
        self.choose(dosedStructures=panel.choices["fixedStructures"], ct=new)
        panel.choices.widgets["quantity"].currentText = "EQD2"
        panel.choices.widgets["fractions"].text = "5 30"
        assert f"{propagated.GetName()}: 30 fractions" in panel.dose.coursesLabel.text
        self.run_task("dose")
        self.assert_verdict("Good")
        old_gy = float(truth["True old dose at the new GTV's centre (Gy)"])
        expected = old_gy * (old_gy / 30 + 10) / 12 + 50 * (50 / 5 + 10) / 12
        assert abs(panel.imported.result["GTV_new"].mean_gy - expected) < 3
        assert "total_dose.dcm" in self.list_written_files("dose-1")
        assert user.is_plot_drawn()
        self.save_screenshot("tutorial-reirradiation")

    def test_surgery(self):
        truth, loaded = self.sample("surgery"), self.load_scans()
        panel = self.open("LungFusion")
        scans = {key: loaded(f"clinic/{key}")[0] for key in ("ct", "ventilation", "perfusion")}
        self.choose(lobes=slicer.util.loadSegmentation(str(self.clinic / "lobes.seg.nrrd")), **scans)
        self.press(panel.applyButton)
        self.assert_verdict("Good")
        assert get_visible_nodes("vtkMRMLSegmentationNode") == {panel.imported.segmentation}
        panel.choices.widgets["removeRll"].click()
        panel.choices.widgets["FEV1"].value = 1.9
        process_events()
        (predicted,) = panel.surgery.table.column("Predicted from perfusion")
        assert abs(predicted - 1.9 * (1 - float(truth["True perfusion, RLL (%)"]) / 100)) < 0.03
        assert f"{predicted:.2f}" in panel.renderReport()
        self.save_screenshot("tutorial-surgery")
