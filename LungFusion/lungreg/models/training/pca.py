"""PCA of displacement fields through their small Gram matrix."""

from typing import Any

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array


def _decompose(gram: Array) -> tuple[Array, Array]:
    """Return the eigenvalues in descending order, and eigenvectors whose signs do not depend on the solver."""
    values, vectors = np.linalg.eigh(gram)
    values, vectors = values[::-1].clip(0), vectors[:, ::-1]
    return values, vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), range(len(values))])


def _cross_validate(gram: Array, groups: Array) -> Array:
    """Return the mean squared error of reconstructing each sample from the other groups, by number of modes."""
    errors = np.empty((len(gram), len(gram) + 1))
    for group in np.unique(groups):
        training = groups != group
        centring = np.eye(len(gram)) - training / training.sum()
        centred = centring @ gram @ centring.T
        values, vectors = _decompose(centred[np.ix_(training, training)])
        nonzero = values > 1e-9 * gram.trace()
        explained = np.zeros((np.sum(~training), len(gram) + 1))
        explained[:, 1 : nonzero.sum() + 1] = (
            centred[np.ix_(~training, training)] @ vectors[:, nonzero]
        ) ** 2 / values[nonzero]
        errors[~training] = centred.diagonal()[~training, None] - explained.cumsum(axis=1)
    return np.asarray(errors.mean(axis=0).clip(0))


def compute_principal_modes(
    fields: Array, weights: Array, groups: Array, *, variance: float, per_axis: bool
) -> dict[str, Any]:
    """Return the attributes of a `DeformationModel` that the PCA determines, by name.

    Parameters
    ----------
    fields, weights
        The displacements [sample, z, y, x, 3] in mm, and the weight of each node [z, y, x].
    groups
        A label for each sample. Cross-validation holds out all samples of a group at once.
    variance, per_axis
        As in `train_model`.
    """
    mean = fields.mean(axis=0)
    centred, inside = fields - mean, weights > 0
    scaled = centred[:, inside].astype(float) * np.sqrt(weights[inside] / weights.sum())[:, None]
    components, errors, total = [], {}, float(np.square(scaled).sum())
    if total < 1e-3 * len(fields):
        raise InputError("The training subjects do not differ from each other; give different ones.")
    for axes in ("x", "y", "z") if per_axis else ("xyz",):
        axis_mask = np.array([axis in axes for axis in "xyz"])
        rows = scaled[..., axis_mask].reshape(len(fields), -1)
        gram = rows @ rows.T
        values, vectors = _decompose(gram)
        errors[axes] = _cross_validate(gram, groups)
        required_count = np.searchsorted(values.cumsum(), variance * values.sum() * (1 - 1e-9)) + 1
        count = min(int(required_count), int(np.sum(values > 1e-8 * total)))
        components += [(values[k], axes, axis_mask, vectors[:, k]) for k in range(count)]
    components.sort(key=lambda mode: -mode[0])

    root, mode_axes = np.sqrt(len(fields) - 1), tuple(axes for _, axes, _, _ in components)
    scores = np.column_stack([vector for *_, vector in components]) * root
    modes = np.tensordot((scores.T / root**2).astype(np.float32), centred, 1)
    modes *= np.array([axis_mask for _, _, axis_mask, _ in components])[:, None, None, None, :]
    totals = [sum(errors[axes][mode_axes[:k].count(axes)] for axes in errors) for k in range(len(components) + 1)]
    return {
        "mean": mean,
        "modes": modes.astype(np.float16).astype(np.float32),  # the precision of the file
        "mode_axes": mode_axes,
        "variance_shares": np.array([value for value, *_ in components]) / total,
        "scores": scores,
        "leave_one_out_mm": np.sqrt(totals),
    }
