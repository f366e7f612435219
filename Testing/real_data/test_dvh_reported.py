"""A structure whose last contour is 0.3 mm wide, in a gradient of 1 Gy/mm."""

import pytest

from lungreg import dose_statistics

pytestmark = pytest.mark.real_data


def test_a_thin_end_contour_is_included(data):
    directory = data / "reported" / "dvh_thin_end_contour_lost"
    cord = dose_statistics(directory / "rd.dcm", directory / "rs.dcm")["Cord"]
    assert (cord.min_gy, cord.max_gy, cord.volume_ml) == pytest.approx((19.5, 43.5, 2.109))
