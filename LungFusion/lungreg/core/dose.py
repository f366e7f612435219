"""The public dose type."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import SimpleITK as sitk

from .dose_metadata import DoseMetadata, DoseQuantity, DoseScope, DoseUnit
from .grid import Array
from .provenance import attach_provenance, get_provenance
from .volume import Volume

if TYPE_CHECKING:
    from typing import Self


class Dose(sitk.Image):  # type: ignore[misc,unused-ignore]
    """A `SimpleITK.Image` that knows what its values mean. NaN marks an unknown dose.

    `sitk.WriteImage` keeps these facts in NRRD and MetaImage. A SimpleITK filter returns a
    `SimpleITK.Image` without them.
    """

    @classmethod
    def from_image(
        cls,
        image: sitk.Image,
        *,
        unit: DoseUnit | None = None,
        quantity: DoseQuantity | None = None,
        scope: DoseScope | None = None,
        fraction_count: int | None = None,
    ) -> Self:
        """The image as a dose. What is stated here replaces what the image states; no value changes.

        Examples
        --------
        >>> dose = lungreg.Dose.from_image(lungreg.read_image("dose.nrrd"), quantity="EQD2")
        >>> dose.quantity, dose.scope
        ('EQD2', 'plan')
        """
        provenance = get_provenance(image)
        metadata = (provenance.dose or DoseMetadata()).with_facts(
            "user", unit=unit, quantity=quantity, scope=scope, fraction_count=fraction_count
        )
        return attach_provenance(cls(image), replace(provenance, dose=metadata))

    @property
    def _metadata(self) -> DoseMetadata:
        return get_provenance(self).dose or DoseMetadata()

    @property
    def quantity(self) -> DoseQuantity:
        """Physical, RBE-weighted, EQD2, BED, or effective if its model is not stated."""
        return self._metadata.quantity

    @property
    def unit(self) -> DoseUnit | None:
        """Gy or cGy; None if nothing states it."""
        return self._metadata.unit

    @property
    def scope(self) -> DoseScope:
        """One session, some beams of a plan, a plan, or a sum of courses."""
        return self._metadata.scope

    @property
    def plans(self) -> tuple[str, ...]:
        """A key for each plan that it belongs to, which is no identifier."""
        return self._metadata.plans

    @property
    def fraction_count(self) -> int | None:
        """The equal fractions that it is the total of. For a session, those that are planned."""
        return self._metadata.fraction_count

    @property
    def prescription_gy(self) -> float | None:
        """The plan's prescription, if it has exactly one."""
        return self._metadata.prescription_gy

    @property
    def alpha_beta_gy(self) -> dict[str, float | None]:
        """Of an EQD2 or a BED, by structure. None where it varies within one."""
        return dict(self._metadata.alpha_beta_gy)

    @property
    def array(self) -> Array:
        """A read-only view of the values, indexed [z, y, x]."""
        return Volume.from_image(self).array

    def to_image(self) -> sitk.Image:
        """A copy as a `SimpleITK.Image`, which keeps the facts in its metadata."""
        return attach_provenance(sitk.Image(self), get_provenance(self))
