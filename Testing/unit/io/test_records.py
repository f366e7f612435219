"""An output file inherits the quality in its run record, in either format."""

import pytest

from lungreg.core.quality import Quality, create_note, create_warning
from lungreg.io.output import OutputDirectory
from lungreg.io.records import RUN_RECORD_NAME, read_recorded_quality

WARNING = create_warning("shift_large", "The shift is {shift_mm} mm, near {location}.", (1, 2, 3), shift_mm=12)
FORMAT_1 = {"verdict": "failed", "reasons": ["The field {folds}."]}
FORMAT_2 = {"format": 2, **Quality.from_findings([WARNING, create_note("unit_assumed", "In mm.")]).to_record()}


def save_output(directory, name, record):
    record = record | {"versions": {"lungreg": "1"}}
    with OutputDirectory(directory, overwrite=True).stage_files(record, RUN_RECORD_NAME) as staging:
        (staging / name).write_text(name)
    return directory / name


def test_format_1_gives_its_sentences(tmp_path):
    quality = read_recorded_quality(save_output(tmp_path, "transform.h5", FORMAT_1))
    assert (quality.verdict, quality.reasons) == ("failed", ("The field {folds}.",))


def test_format_2_gives_its_findings_without_notes(tmp_path):
    quality = read_recorded_quality(save_output(tmp_path, "transform.h5", FORMAT_2))
    assert (quality.verdict, quality.findings, quality.reasons) == ("check", (WARNING,), (WARNING.message,))


@pytest.mark.parametrize(("earlier", "later"), [(FORMAT_1, FORMAT_2), (FORMAT_2, FORMAT_1)])
def test_a_retained_file_keeps_the_quality_of_its_run(tmp_path, earlier, later):
    file = save_output(tmp_path, "transform.h5", earlier)
    expected = read_recorded_quality(file)
    save_output(tmp_path, "dose.nrrd", later)
    actual = read_recorded_quality(file)
    assert (actual.verdict, actual.findings) == (earlier["verdict"], expected.findings)


def test_a_modified_file_has_no_recorded_quality(tmp_path):
    file = save_output(tmp_path, "transform.h5", FORMAT_2)
    file.write_text("edited")
    assert read_recorded_quality(file) is None
