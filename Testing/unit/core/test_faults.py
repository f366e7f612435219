"""Invalid images for every input of every task, and resource limits of the machine."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from lungreg.numerics.compilation import kernel
from support import compute_percent_errors, get_array, get_lobar_percents, make_image_like


def convert_to_metres(image):
    copy = sitk.Image(image)
    copy.SetSpacing(np.divide(image.GetSpacing(), 1000).tolist())
    return copy


FAULTS = {
    "vector": (lambda image: sitk.Compose([image] * 3), "several values"),
    "4D": (lambda image: sitk.JoinSeries([image] * 2), "4D"),
    "metres": (convert_to_metres, "metres"),
    "blank": (lambda image: image * 0, "same value|empty"),
    "NaN": (lambda image: make_image_like(image, np.full(get_array(image).shape, np.nan, np.float32)), "finite|empty"),
    "a wrong path": (lambda image: "scan.nrrd", "scan.nrrd does not exist"),
    "an array": (get_array, "SimpleITK image"),
}
CALLS = {
    "register": lambda s, corrupt: lungreg.register(s.ct, corrupt(s.ct)),
    "mask": lambda s, corrupt: lungreg.register(s.ct, s.ct, fixed_mask=corrupt(s.lobes)),
    "track": lambda s, corrupt: lungreg.track([corrupt(s.ct), s.ct]),
    "align": lambda s, corrupt: lungreg.align_shapes(s.lobes, corrupt(s.lobes)),
    "fuse CT": lambda s, corrupt: lungreg.fuse(corrupt(s.ct), s.lobes, perfusion=s.perfusion),
    "fuse lobes": lambda s, corrupt: lungreg.fuse(s.ct, corrupt(s.lobes), perfusion=s.perfusion),
    "fuse SPECT": lambda s, corrupt: lungreg.fuse(s.ct, s.lobes, ventilation=corrupt(s.ventilation)),
    "evaluate": lambda s, corrupt: lungreg.evaluate(sitk.Transform(), fixed=s.ct, moving=corrupt(s.ct)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_image_is_named_in_one_sentence(study, call, fault):
    corrupt, message = FAULTS[fault]
    with pytest.raises(lungreg.InputError, match=message) as raised:
        CALLS[call](study, corrupt)
    assert ". " not in str(raised.value)


def test_a_ct_stored_with_an_offset_and_padding_gives_the_same_fusion(study, fused):
    stored = get_array(study.ct) + 1024
    stored[:, :3] = -2000
    spect = {"ventilation": study.ventilation, "perfusion": study.perfusion}
    result, in_hu = (
        lungreg.fuse(make_image_like(study.ct, array), study.lobes, **spect) for array in (stored, stored - 1024)
    )
    assert compute_percent_errors(result.table, get_lobar_percents(in_hu.table)).max() < 0.001
    # The padding hides some skin, which is then estimated. Measured: 0.0018 points; the limit is about twice that.
    assert compute_percent_errors(result.table, get_lobar_percents(fused.table)).max() < 0.004
    assert result.table.rows["LUL"].emphysema_percent == fused.table.rows["LUL"].emphysema_percent


def test_raw_projections_in_a_volume_give_no_table(study):
    counts = get_array(study.perfusion).astype(np.float32)
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    across = np.indices(counts.shape[1:]) - 47.5
    bins = [(across[0] * np.sin(a) + across[1] * np.cos(a) + 48).clip(0, 95).astype(int).ravel() for a in angles]
    views = sitk.GetImageFromArray(np.array([[np.bincount(b, row.ravel(), 96) for row in counts] for b in bins]))
    views.SetSpacing(study.perfusion.GetSpacing())
    assert lungreg.fuse(study.ct, study.lobes, perfusion=views).quality.failed


def test_warp_and_inverse_agree_on_the_centroid_of_a_blob(breath, registered):
    point, grid = breath.moving_points[0], registered.moving_grid
    blob = np.exp(-np.square(grid.get_points() - point).sum(axis=-1) / 50).astype(np.float32)
    warped = get_array(registered.warp(make_image_like(breath.moving, blob)))
    centroid = np.average(registered.fixed_grid.get_points().reshape(-1, 3), axis=0, weights=warped.ravel())
    np.testing.assert_allclose(centroid, registered.inverse.TransformPoint(point.tolist()), atol=0.5)
    assert np.linalg.norm(centroid - point) > 3


def run_python(argv, directory, limit=None, **environment):
    return subprocess.run(
        [sys.executable, *argv],
        cwd=directory,
        env=os.environ | environment,
        preexec_fn=limit and (lambda: resource.setrlimit(limit[0], (limit[1], limit[1]))),
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("max_file_bytes", [100_000, 40_000_000], ids=["for the transform", "for the image"])
def test_a_full_disk_gives_one_error_line_and_keeps_the_earlier_result(breath, registered, tmp_path, max_file_bytes):
    """A limit on file size stands in for the disk."""
    fine = sitk.Expand(sitk.Cast(breath.fixed, sitk.sitkFloat32), [3, 2, 2]) if max_file_bytes > 1e6 else breath.fixed
    sitk.WriteImage(fine, tmp_path / "ct.nrrd")
    registered.save(tmp_path / "out")
    earlier = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    argv = ["-m", "lungreg", "register", "ct.nrrd", "ct.nrrd", "-o", "out", "--overwrite", "-q", "--method", "of"]
    process = run_python(argv, tmp_path, (resource.RLIMIT_FSIZE, max_file_bytes))
    assert process.returncode == 2
    (line,) = process.stderr.splitlines()
    assert line.startswith("lungreg: Cannot write to out")
    assert {file: file.read_bytes() for file in (tmp_path / "out").iterdir()} == earlier


def test_an_image_above_the_limit_is_refused_from_its_header_under_a_memory_cap(tmp_path):
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 1200 1200 1000\nendian: little\nencoding: raw\n\n"
    with (tmp_path / "huge.nrrd").open("w") as file:
        file.write(header)
        file.truncate(len(header) + 2 * 1200 * 1200 * 1000)  # sparse
    argv = ["-m", "lungreg", "register", "huge.nrrd", "huge.nrrd", "-o", "out", "-q"]
    process = run_python(argv, tmp_path, (resource.RLIMIT_DATA, 1_500_000_000), OPENBLAS_NUM_THREADS="1")
    assert process.returncode == 2
    assert "above the limit of 1.2 billion" in process.stderr


def test_kernels_are_cached_in_a_non_ascii_directory(tmp_path):
    code = (
        "import numpy as np; from lungreg.numerics import interpolation as s;"
        "assert s.transform_vectors(np.ones((1, 3)), 2 * np.eye(3)).sum() == 6;"
        "print(sum(s._transform_vectors.stats.cache_hits.values()))"
    )
    runs = [run_python(["-c", code], tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "Jörg 肺")) for _ in range(2)]
    assert [process.stdout.strip() for process in runs] == ["0", "1"]


UNCACHED_KERNEL = """
from %s import kernel

@kernel
def double(value):
    return 2 * value

print(double(21), double.stats.cache_path)
"""


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "module.py").write_text(UNCACHED_KERNEL % kernel.__module__)
    blocked = tmp_path / "__pycache__"  # a file in place of the directory blocks root too
    blocked.touch()
    cache_roots = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    process = run_python(["module.py"], tmp_path, **cache_roots)
    assert process.stdout.split() == ["42", "None"], process.stderr
