"""Measures, in a band around a surface, how much each position of a CT resembles a fissure.

A fissure is a sheet that is slightly denser than the lung on both sides, and that lies in a gap between vessel trees.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import kernel
from lungreg.numerics.filters import blur
from lungreg.numerics.interpolation import as_component_array, as_float32, flatten_volume, interpolate_component
from lungreg.numerics.thread_pool import run_parallel

from .band import Band
from .surface import CONTROL_SPACING_MM, MAP_SHAPE, Surface
from .vessels import compute_gap_scores, detect_vessels

_SUBDIVISION = 3  # samples for each control point along u and v
_PATCH_RADIUS = 5  # in samples: a fissure is flat over 15 mm
_SLOPES = np.linspace(-1, 1, 9)  # of a patch against the band; half a step is 0.8 mm at the patch's edge
_FLANK_LEVELS = 2  # from a sheet's centre to the lung beside it
_SATURATION = 1.5  # times the median contrast, so that a patch's score counts voxels and no bright voxel dominates it
_MIN_CONTRAST_HU, _MIN_SHEET_DEVIATION = 5.0, 0.025  # they keep a uniform lung free of detections
_ONE_SIGMA_QUANTILE = 0.84
_INTERIOR_SIGMA_MM, _INTERIOR_LEVEL = 1.4, 0.92  # erodes the lung by 2 mm
_VESSEL_SIGMA_MM, _VESSEL_LEVEL = 1.0, 0.2  # the smallest vessels that show; blurred, their margins reach this level


@kernel
def _sample_columns(start: int, stop: int, array: Array, bases: Array, step: Array, spans: Array, out: Array) -> None:
    """Write to `out` [v, u, level] the values at the indices `bases` [v, u, 3] + level * `step`, within `spans`."""
    volume = flatten_volume(array)
    for v in range(start, stop):
        for u in range(out.shape[1]):
            x, y, z = bases[v, u, 0], bases[v, u, 1], bases[v, u, 2]
            for level in range(spans[v, u, 0], spans[v, u, 1]):
                t = np.float32(level)
                out[v, u, level] = interpolate_component(volume, x + t * step[0], y + t * step[1], z + t * step[2], 0)


@kernel
def _sum_along_slopes(start: int, stop: int, values: Array, shifts: Array, is_active: Array, out: Array) -> None:
    """Sum `values` [row, sample, level] along its samples, with the level offsets `shifts` [tap], into `out`.

    `out` is [row, control point, level], and is written where `is_active` [row, control point].
    """
    level_count = values.shape[2]
    for row in range(start, stop):
        for point in range(out.shape[1]):
            if is_active[row, point]:
                total = out[row, point]
                total[:] = 0
                for tap in range(len(shifts)):
                    sample, shift = _SUBDIVISION * point + _SUBDIVISION // 2 + tap - _PATCH_RADIUS, shifts[tap]
                    if 0 <= sample < values.shape[1]:
                        source, target = values[row, sample, max(shift, 0) :], total[max(-shift, 0) :]
                        for level in range(level_count - abs(shift)):
                            target[level] += source[level]


@dataclass(frozen=True, eq=False)
class LungTexture:
    """What the CT shows of one lung.

    Attributes
    ----------
    density
        In HU; NaN outside the lung and next to the pleura.
    weights
        0 in and next to a vessel, rising to 1 in the parenchyma.
    gaps
        From `compute_gap_scores`.
    occupancy
        The lung's mask, blurred.
    """

    density: Volume
    weights: Volume
    gaps: Volume
    occupancy: Volume

    @classmethod
    def from_ct(cls, ct: Volume, lung: Array) -> LungTexture:
        """Analyse the mask `lung` of `ct`, which is in HU with voxels of about 1 mm."""
        ct = ct.with_values(np.where(np.isnan(ct.array), np.float32(0), ct.array))
        occupancy = blur(lung, _INTERIOR_SIGMA_MM / ct.grid.spacing)
        for axis in range(3):  # `sample` repeats the outermost values
            occupancy.swapaxes(0, axis)[[0, -1]] = 0
        interior = occupancy > _INTERIOR_LEVEL
        vessels = blur(detect_vessels(ct, interior, _VESSEL_SIGMA_MM)[0], _VESSEL_SIGMA_MM / ct.grid.spacing)
        return cls(
            ct.with_values(np.where(interior, ct.array, np.float32(np.nan))),
            ct.with_values((1 - vessels / _VESSEL_LEVEL).clip(0)),
            compute_gap_scores(ct, ct.with_values(lung)),
            ct.with_values(occupancy),
        )


def _sample_band(volume: Volume, bases: Array, step: Array, spans: Array, level_count: int) -> Array:
    """Return `volume` at `bases` [v, u, 3] + level * `step`, in LPS mm, for the levels in `spans`; else NaN."""
    out = np.full((*spans.shape[:2], level_count), np.nan, np.float32)
    indices, index_step = as_float32(volume.grid.index(bases)), as_float32(volume.grid.to_index[:3, :3] @ step)
    run_parallel(_sample_columns, len(out), out.size, as_component_array(volume.array), indices, index_step, spans, out)
    return out


def _average_patches(values: Array, is_active: Array) -> Array:
    """Return, for each control point and level, the highest mean of `values` over a flat patch of any slope."""
    taps_mm = np.arange(-_PATCH_RADIUS, _PATCH_RADIUS + 1) * CONTROL_SPACING_MM / _SUBDIVISION
    shifts = np.outer(_SLOPES, taps_mm).round().astype(np.int32)
    is_row_active = ndimage.maximum_filter1d(is_active.repeat(_SUBDIVISION, axis=0), len(taps_mm), axis=0)
    is_column_active = np.ascontiguousarray(is_active.T)
    rows = np.zeros((*is_row_active.shape, values.shape[2]), np.float32)
    patches = np.zeros((*is_column_active.shape, values.shape[2]), np.float32)
    best = np.full_like(patches, -np.inf)
    for u_shifts in shifts:
        run_parallel(_sum_along_slopes, len(rows), rows.size, values, u_shifts, is_row_active, rows)
        columns = np.ascontiguousarray(rows.transpose(1, 0, 2))
        for v_shifts in shifts:
            run_parallel(_sum_along_slopes, len(patches), rows.size, columns, v_shifts, is_column_active, patches)
            np.maximum(best, patches, out=best)
    return best.transpose(1, 0, 2) / np.float32(len(taps_mm) ** 2)


def measure_band(texture: LungTexture, surface: Surface, radius: int) -> Band:
    """Measure `texture` at whole levels up to `radius` above and below `surface`."""
    level_count, step = 2 * radius + 1, surface.to_world[:3, 2]
    bases = surface.get_points(-radius)
    whole = np.tile(np.array([0, level_count], np.int32), (*MAP_SHAPE, 1))
    occupancy, gaps = (
        _sample_band(each, bases, step, whole, level_count) for each in (texture.occupancy, texture.gaps)
    )
    in_lung, gaps[occupancy < _INTERIOR_LEVEL] = occupancy > 0.5, np.nan

    is_near = ndimage.maximum_filter(in_lung, (3, 3, 1))
    spans = np.stack([is_near.argmax(axis=2), level_count - is_near[..., ::-1].argmax(axis=2)], axis=-1)
    spans = (
        (spans * is_near.any(axis=2, keepdims=True)).astype(np.int32).repeat(_SUBDIVISION, 0).repeat(_SUBDIVISION, 1)
    )
    fine_bases = ndimage.zoom(bases, (_SUBDIVISION, _SUBDIVISION, 1), order=1, mode="nearest", grid_mode=True)
    density = _sample_band(texture.density, fine_bases, step, spans, level_count)
    flanks = (density[..., 2 * _FLANK_LEVELS :] + density[..., : -2 * _FLANK_LEVELS]) / 2
    contrast = np.full_like(density, np.nan)
    contrast[..., _FLANK_LEVELS:-_FLANK_LEVELS] = density[..., _FLANK_LEVELS:-_FLANK_LEVELS] - flanks
    samples = np.abs(contrast[::5, ::5])
    contrast /= _SATURATION * np.median(np.r_[samples[np.isfinite(samples)], 0]).clip(_MIN_CONTRAST_HU)
    weights = _sample_band(texture.weights, fine_bases, step, spans, level_count)
    votes = contrast.clip(-1, 1) * weights
    votes[np.isnan(votes)] = 0
    sheets = _average_patches(votes, in_lung.any(axis=2))
    median, high = np.quantile(np.r_[sheets[np.isfinite(gaps)], 0], (0.5, _ONE_SIGMA_QUANTILE))
    sheets = np.where(in_lung, (sheets - median) / max(high - median, _MIN_SHEET_DEVIATION), 0)
    return Band(surface.heights - radius, sheets.astype(np.float32), gaps, in_lung)
