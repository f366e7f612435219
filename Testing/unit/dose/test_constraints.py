"""Constraint tables as users save them, against doses whose statistics are known in closed form."""

import math
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from dose_samples import make_box, make_dose
from lungreg import InputError, Table, dose_statistics, write_structures
from lungreg.cli.main import main
from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.dose.constraint_table import read_constraints
from lungreg.dose.structure_names import NameTable, read_name_table
from lungreg.report.charts import format_css_colour
from support import DIRECTIONS, read_csv

CORD = make_box("SpinalCord", 10)  # 8 mL


def make_ramp(direction="plain", centre_gy=30):
    """It rises by 1 Gy/mm towards the head, so CORD receives 20 to 40 Gy, evenly distributed."""
    grid = Grid.from_centre((30, 30, 30), DIRECTIONS[direction] * (2.5, 2.0, 3.0), (0, 0, 0))
    return Volume((centre_gy + grid.get_points()[..., 2]).astype(np.float32).clip(0), grid).to_image()


def make_table(*rows, header=("structure", "metric", "limit")):
    return Table(header, tuple(rows))


def compute_eqd2(total_gy, fraction_count, alpha_beta_gy=3):
    return total_gy * (total_gy / fraction_count + alpha_beta_gy) / (2 + alpha_beta_gy)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_each_metric_has_its_analytic_value_status_and_available_dose(direction):
    expected = {
        ("Dmax", "45"): (40, "pass", 5),
        ("Dmean", "< 2500 cGy"): (3000, "fail", -5),
        ("D0.8cc", "39 Gy"): (38, "pass", 1),
        ("D95%", "> 22"): (21, "fail", math.nan),
        ("V35", "50"): (25, "pass", 5),
        ("V3500cGy", "1 cc"): (2, "fail", -2.5),
        ("CV25Gy[cc]", "1"): (2, "pass", 2.5),
        ("DC25%[Gy]", "<=26"): (25, "pass", 1),
        ("D50%", "< 80%"): (75, "pass", 2),
        ("Dmin", "ALARA"): (20, "no limit", math.nan),
    }
    table = make_table(*(("spinal cord", *key) for key in expected))
    result = dose_statistics(make_ramp(direction), [CORD], constraints=table, prescription_gy=40)
    for actual, (value, status, available_gy) in zip(result.constraints, expected.values(), strict=True):
        assert (actual.structure, actual.status) == ("SpinalCord", status)
        assert actual.value == pytest.approx(value, rel=0.004)
        assert actual.available_gy == pytest.approx(available_gy, abs=0.05, nan_ok=True)
    failures = [each for each in result.quality.findings if each.code == "constraint_failed"]
    assert [each.location_mm[2] for each in failures] == pytest.approx([10, -10, 10], abs=0.05)
    assert result.quality.verdict == "check"


SAVED_FORMS = [
    "Structure,Metric,Limit\nCord,D0.03cc,45.5\nCord,V20,30\n",
    "\ufeffsep=;\r\nThorax;;\r\n;;\r\nORGAN;Parameter;Grenzwert\r\nCord;D0,03cc;≤ 45,5 Gy\r\n;V20 Gy;30 %\r\n;;\r\n",
    "OAR\tMetric\tLimit (cGy)\tComment\nCord\tD 0.03 cm³\t4550\tsee, protocol\nCord\tV2000\t30%\t\n",
    "Structure ID,DVH Objective,Evaluator,Priority\nCord,D0.03cc[Gy],<=45.5,1\nCord,V20Gy[%],<=30,2\n",
    "Organ|Constraint\nCord|D0.03mL <= 45.5Gy\nCord|V20Gy ≤ 30%\n",
    'name,limit,unit,operator,metric\nCord,"45,5",Gy,<=,D0.03cc\nCord,30,%,<=,V(20 Gy)\n',
    "Structure,Volume,Max dose (Gy)\nCord,<0.03 cc,45.5\nCord,V20,30%\n",
    "Medical Physics, tumour bed\nOrgan,D0.03cc (Gy),Dmean,V20 (%)\nCord,45.5,,30\n",
    "Structure,Metric,Min,Max\nCord,D0.03cc,,45.5\nCord,V20,,30\n",
    'Structure,Metric,Limit\n,,cGy\nCord,D0.03cc,"4,550"\nCord,"V2,000cGy",30\n',
    "# ours\nCord,D0.03cc,45.5\nCord,V20,30\n",
    "Structure,Metric,Limit (Gy),Limit (%)\nSerial organs,,,\nCord,D0.03cc,45.5,\nCord,V20,,30\n",
]


@pytest.mark.parametrize("text", SAVED_FORMS)
def test_every_saved_form_gives_the_same_limits(tmp_path, text):
    (tmp_path / "limits.csv").write_bytes(text.encode())
    actual = []
    for each in read_constraints(tmp_path / "limits.csv").constraints:
        limit, metric = each.limit, each.limit.build_metric(None, is_target=False)
        value = limit.value / (100 if limit.unit == "cGy" else 1)
        assert limit.quantity is None
        actual.append((each.structure, metric.kind, metric.number, metric.in_ml, limit.operator or "<=", value))
    assert actual == [("Cord", "D", 0.03, True, "<=", 45.5), ("Cord", "V", 20, False, "<=", 30)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("Cord,Dmax,4500", "too high for Gy"),
        ("Cord,Dmax,45,5", "under no heading"),
        ("Cord,D0.03,45", "in cc or in percent"),
        ("Cord,V20,0.3", "not clearly a percentage"),
        ("Cord,V20,30 Gy", "is a volume"),
        ('Cord,V12Gy,"1,500 cc"', "decimals or for thousands"),
        ("Cord,Dmax,? 45", "not understood"),
        ("Cord,Dmax,45-50", "not understood"),
        ("Cord,NTCP,5", "not known"),
        ("Cord,Dmax[cGy],45 Gy", "give one unit"),
        ("Cord;Dmax;45", "lacks its structure or its metric"),
        ("Cord,D95,>95%", "give the prescription"),
        ("PTV,V95,>98", "in Gy or in percent"),
        ("PTV,Dmean,60", "minimum or a maximum"),
    ],
)
def test_an_ambiguous_row_is_refused_with_its_line(tmp_path, row, message):
    (tmp_path / "limits.csv").write_text(f"structure,metric,limit\nCord,Dmax,45\n{row}\n")
    with pytest.raises(InputError, match=f"Line 3 of .*{message}"):
        dose_statistics(make_dose(30), [CORD, make_box("PTV")], constraints=tmp_path / "limits.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Structure,Metric,Limit (Gy)\nA,Dmax,4¹\nA,V9,< 3 cm³ *", [("Dmax", 4, "Gy"), ("V9Gy[cc]", 3, "mL")]),
        ("Structure,Metric,Limit (%)\nPTV,Dmax,107", [("Dmax", 107, "%")]),
        ("Structure,Metric,Limit,Plan value,Previous dose\nA,DMax (0.5cc),45,31,20", [("D0.5cc", 45, "Gy")]),
        ("Structure,Volume,Min dose,Max dose\nA,95%,57,\nA,,,64", [("D95%", 57, "Gy"), ("Dmax", 64, "Gy")]),
        (
            "Serial tissue,Volume,Volume max (Gy),Max point dose (Gy)\nA,<0.35 cc,22,28\n"
            "Parallel tissue,Critical volume (cc),Critical volume dose max (Gy)\nB,1500,12.5",
            [("D0.35cc", 22, "Gy"), ("Dmax", 28, "Gy"), ("DC1500cc", 12.5, "Gy")],
        ),
    ],
    ids=["footnotes", "percent", "results", "bounds", "critical volume"],
)
def test_headings_and_footnotes_keep_their_meaning(tmp_path, text, expected):
    (tmp_path / "limits.csv").write_text(text, "utf-8")
    limits = [each.limit for each in read_constraints(tmp_path / "limits.csv").constraints]
    assert [(limit.metric_name, limit.value, limit.unit) for limit in limits] == expected


@pytest.mark.parametrize(
    "text",
    [
        "OAR,Constraint,3 fractions,,5 fractions,\n,,Optimal,Mandatory,Optimal,Mandatory\nA,D1cc,,21,,30",
        "Structure,Metric,Limit\n3 fractions,,\nA,D1cc,21\n5 fractions,,\nA,D1cc,30",
    ],
    ids=["merged headings", "sections"],
)
def test_each_limit_has_the_fraction_count_above_it(tmp_path, text):
    (tmp_path / "limits.csv").write_text(text)
    constraints = read_constraints(tmp_path / "limits.csv").constraints
    assert [(each.fraction_count, each.limit.value) for each in constraints] == [(3, 21), (5, 30)]


@pytest.mark.parametrize(
    ("heading", "row", "message"),
    [
        ("Limit", ("PTV", "Dmax", "< 107"), "Gy or in percent"),
        ("Limit", ("PTV", "1500 cc", "12.5"), "DC1500cc or D1500cc"),
        ("Limit (Gy/fx)", ("PTV", "Dmax", "6"), "for one fraction"),
    ],
)
def test_a_limit_with_two_readings_is_refused(heading, row, message):
    table = make_table(row, header=("Structure", "Metric", heading))
    with pytest.raises(InputError, match=message):
        dose_statistics(make_ramp(), [make_box("PTV", 10)], constraints=table)


@pytest.mark.parametrize("header", ["", "Local name,TG-263 name\n", "Source,Target\n"])
def test_the_standard_name_may_be_in_the_second_column(tmp_path, header):
    (tmp_path / "names.csv").write_text(f"{header}Cor,Heart\nRM,SpinalCord")
    assert read_name_table(tmp_path / "names.csv").get_standard_name("Cor") == "Heart"


def test_a_name_table_with_a_column_for_each_structure_is_refused(tmp_path):
    (tmp_path / "names.csv").write_text("Heart,Cord\nCor,RM")
    with pytest.raises(InputError, match="'Heart' and 'Cord' share a row"):
        read_name_table(tmp_path / "names.csv")


def test_the_report_keeps_similar_and_light_colours():
    colours = (1.0, 1.0, 0.0), (1.0, 0.9, 0.0)
    structures = [replace(CORD, name=f"Box {index}", colour=colour) for index, colour in enumerate(colours)]
    report = dose_statistics(make_ramp(), structures).report
    assert all(format_css_colour(colour) in report for colour in colours)


def test_a_straddling_range_is_no_pass():
    table = make_table(*(("Cord", "Dmax", limit) for limit in (43, 41, 39)), ("Cord", "CV30Gy", "45%"))
    results = dose_statistics(make_ramp(), [CORD], constraints=table, error_bound_mm=2).constraints
    assert [each.status for each in results] == ["pass", "uncertain", "fail", "uncertain"]
    assert (results[0].lowest, results[0].highest, results[0].min_available_gy) == pytest.approx((38, 42, 1), abs=0.05)
    assert (results[3].lowest, results[3].highest) == pytest.approx((40, 60), abs=0.2)


def test_a_lower_bound_is_no_pass_also_after_saving(tmp_path):
    table = make_table(("Cord", "Dmax", 60), ("Cord", "Dmax", 45))
    doses = [make_dose(30), make_dose(20, centre=(0, 0, 48))]
    result = dose_statistics(doses, [CORD], constraints=table)
    assert [(each.status, each.cause) for each in result.constraints] == [("uncertain", "incomplete"), ("fail", None)]
    assert math.isnan(result.constraints[0].min_available_gy)
    result.save(tmp_path / "sum")
    again = dose_statistics(tmp_path / "sum/total_dose.nrrd", [CORD], constraints=table)
    assert [each.status for each in again.constraints] == ["uncertain", "fail"]


def test_a_value_at_the_limit_meets_only_an_inclusive_one():
    table = make_table(*(("Cord", "Dmax", limit) for limit in ("30.1", "<30.1", "≥30.1", ">30.1")))
    results = dose_statistics(make_dose(30.1), [CORD], constraints=table).constraints
    assert [each.passed for each in results] == [True, False, True, False]


def test_physical_and_eqd2_limits_are_each_evaluated_in_their_own_quantity():
    doses, options = [make_dose(30), make_dose(20)], {"fractions": [15, 2]}
    table = make_table(("Cord", "Dmax", "60 Gy physical"), ("Cord", "Dmax", "60 Gy EQD2"), ("Cord", "Dmax", "150 BED3"))
    for quantity in (None, "physical", "EQD2"):
        results = dose_statistics(doses, [CORD], constraints=table, quantity=quantity, **options).constraints
        assert [each.value for each in results] == pytest.approx([50, 82, 82 * 5 / 3])
        assert [each.status for each in results] == ["pass", "fail", "pass"]
    unlabelled = make_table(("Cord", "Dmax", 60))
    with pytest.raises(InputError, match="physical or EQD2"):
        dose_statistics(doses, [CORD], constraints=unlabelled, **options)
    total = dose_statistics(doses, [CORD], constraints=unlabelled, quantity="EQD2", **options)
    assert (total.constraints[0].status, total.constraints[0].unit_label) == ("fail", "Gy EQD2")
    with pytest.raises(InputError, match="may be a physical dose or in EQD2"):
        dose_statistics(total.total, [CORD], constraints=unlabelled)
    with pytest.raises(InputError, match="limit is a physical dose"):
        dose_statistics(total.total, [CORD], constraints=table)
    mixed = make_table(("Cord", "Dmax", "60 Gy EQD2"), ("Cord", "Dmean", "40 Gy"))
    with pytest.raises(InputError, match=r"Line 3.*may be a physical dose"):
        dose_statistics(doses, [CORD], constraints=mixed, quantity="EQD2", **options)


@pytest.mark.parametrize(
    "text",
    [
        "Cumulative limits in EQD2\nstructure,metric,limit\nCord,Dmax,60\n",
        "structure,metric,limit\nCord,Dmax,60\nAll limits are EQD2\n",
        "structure,metric,Limit (Gy EQD2)\nCord,Dmax,60\n",
        "structure,metric,limit\nCord,Max[EQD2Gy],60\n",
        "structure,metric,limit,quantity\nCord,Dmax,60,eqd2\n",
    ],
)
def test_eqd2_is_recognized_wherever_a_table_states_it(tmp_path, text):
    (tmp_path / "limits.csv").write_text(text)
    assert read_constraints(tmp_path / "limits.csv").constraints[0].limit.quantity == "EQD2"


def test_a_column_headed_by_a_metric_keeps_it_beside_a_volume_limit():
    header = "Serial tissue", "Volume", "Threshold dose (Gy)", "Max point dose (Gy)"
    limits = read_constraints(make_table(("Cord", "<0.35 cc", 23, 30), header=header)).constraints
    assert [(each.limit.metric_name, each.limit.value) for each in limits] == [("D0.35cc", 23), ("Dmax", 30)]


def test_limits_for_another_schedule_are_not_applied():
    table = make_table(("Cord", "Dmax", 22, 30), header=("Organ", "Metric", "3 fractions", "5 fx"))
    (result,) = dose_statistics(make_dose(25), [CORD], constraints=table, fractions=5).constraints
    assert (result.limit, result.status) == (30, "pass")
    with pytest.raises(InputError, match="one course of 3 or 5 fractions"):
        dose_statistics(make_dose(25), [CORD], constraints=table, fractions=8)


def test_recovery_applies_to_each_organ_and_course_in_the_table_and_the_image():
    structures = [make_box("Cord", 4, (-20, 0, 0)), make_box("Heart", 4, (20, 0, 0)), make_box("PTV")]
    doses, counts = [make_dose(40), make_dose(30), make_dose(20)], [20, 10, 5]
    header = "structure", "metric", "limit (EQD2)", "α/β", "Recovery 1 (%)", "Recovery 2 (%)"
    table = make_table(("Myelon", "Dmax", 100, 2, 50, 25), header=header)
    result = dose_statistics(
        doses, structures, fractions=counts, constraints=table, recovery={"other": "10%/0/0"}, new_fractions=3
    )
    cord_gy = 0.5 * compute_eqd2(40, 20, 2) + 0.75 * compute_eqd2(30, 10, 2) + compute_eqd2(20, 5, 2)
    heart_gy = 0.9 * compute_eqd2(40, 20) + compute_eqd2(30, 10) + compute_eqd2(20, 5)
    target_gy = sum(compute_eqd2(total, count, 10) for total, count in zip((40, 30, 20), counts, strict=True))
    for name, x, expected_gy in (("Cord", -20, cord_gy), ("Heart", 20, heart_gy), ("PTV", 1, target_gy)):
        assert result[name].max_gy == pytest.approx(expected_gy)
        assert result.total[result.total.TransformPhysicalPointToIndex((x, 1, 1))] == pytest.approx(expected_gy)
    (physical_gy,) = result.constraint_table().column("available_physical_gy")
    assert cord_gy + compute_eqd2(physical_gy, 3, 2) == pytest.approx(100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recovery": {"Cord": 25}}, "not a fraction"),
        ({"recovery": {"Cord": [0.1, 0.1, 0]}}, "there are 2 doses"),
        ({"recovery": {"Cord": 0.25}, "error_bound_mm": [0, 2]}, "last dose is a warped one"),
        ({"recovery": {"Cord": 0.25}, "quantity": "physical"}, "not to a physical dose"),
        ({"recovery": {"Liver": 0.25}}, "No structure is named"),
        ({"constraints": make_table(("Cord", "Dmax", 5), header=("organ", "metric", "soll"))}, "no limits"),
        ({"new_fractions": 5}, "no effect"),
        ({"names": make_table(("a", "b"), header=("standard", "alias"))}, "no effect"),
        ({"constraints": make_table(("Liver", "Dmax", 5))}, "No constraint"),
    ],
)
def test_options_without_one_meaning_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        dose_statistics([make_dose(30), make_dose(20)], [CORD], **{"quantity": "EQD2", "fractions": [15, 2]} | options)


def test_constraints_find_combined_lungs_and_both_sides_and_name_absent_structures():
    structures = [make_box(name, 5, (x, 0, 0)) for name, x in (("Lunge li", 20), ("Lunge re", -20))]
    structures += [make_box("GTV", 2, (20, 0, 0)), make_box("PTV", 3, (20, 0, 0))]
    structures += [make_box(name, 2) for name in ("L Brachial Plexus", "BrachialPlex_R")]
    names = ["Total lung", "Lung-GTV", "Lungs minus PTV", "Left lung", "Brachial plexus", "Liver"]
    table = make_table(*((name, "V5", "9 cc") for name in names))
    result = dose_statistics(make_dose(30), structures, constraints=table)
    expected_ml = [2, 2 - 0.064, 2 - 0.216, 1, 0.064, 0.064, math.nan]
    assert [each.value for each in result.constraints] == pytest.approx(expected_ml, nan_ok=True)
    assert (result.quality.verdict, result.quality.codes[0]) == ("check", "constraint_structure_absent")


@pytest.mark.parametrize(
    "text",
    [
        "Heart,Cor,Hz_neu\n",
        'Standard name,Alias\nHeart,Cor|Hz_neu\n"Cor, old","Cor, old"\n',
        "Cor,Heart\nhz neu,Heart\n",
        "Our names\nName;Standard name\nCor;Heart\nHZ_NEU;Heart\n",
        'name,aliases,notes\nHeart,"Cor, Hz_neu",Liver\n',
    ],
)
def test_a_name_table_is_read_in_either_direction(tmp_path, text):
    (tmp_path / "names.csv").write_text(text)
    names = read_name_table(tmp_path / "names.csv")
    assert {names.get_standard_name(name) for name in ("COR", "Hz_neu", "Herz", "HEART")} == {"Heart"}
    assert names.get_standard_name("Leber") == "Liver"


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("Cord", "SpinalCanal"),
        ("Cord", "Cord_PRV"),
        ("Heart", "Heart-PTV"),
        ("Lung_L", "Lung_R"),
        ("Lungs", "Lung_L"),
        ("Lung-GTV", "Lung_GTV"),
        ("PTV+5", "PTV-5"),
        ("PTV1_2", "PTV12"),
    ],
)
def test_different_structures_never_match(name, other):
    assert NameTable().find_matches(name, [other]) == []


def test_the_command_writes_the_decision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sitk.WriteImage(make_dose(40), "old.nrrd")
    sitk.WriteImage(make_dose(2000), "new_cGy.nrrd")
    write_structures([make_box("<b>SC</b>")], "organs.seg.nrrd")
    (tmp_path / "limits.csv").write_text("structure,metric,limit\nCord,Dmax,50 Gy EQD2\n")
    (tmp_path / "names.csv").write_text("Cord,<b>SC</b>\n")
    options = "--fractions 20 5 --constraints limits.csv --names names.csv --recovery other=25% -o out -q"
    assert main(["dose", "old.nrrd", "new_cGy.nrrd", "--structures", "organs.seg.nrrd", *options.split()]) == 0
    row = dict(zip(*read_csv(tmp_path / "out/dose_constraints.csv"), strict=True))
    assert (row["Status"], float(row["Value"]), float(row["Available (Gy)"])) == (
        "fail",
        pytest.approx(58),
        pytest.approx(-8),
    )
    assert "<b>" not in (tmp_path / "out/report.html").read_text("utf-8")
