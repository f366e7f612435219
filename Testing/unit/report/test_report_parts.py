"""The parts of a page, and colour bars."""

import re

import numpy as np
import pytest

from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.report.page import Page
from lungreg.report.slices import WindowedVolume, blend_heat_map, build_heat_map_bar


def get_tick_colour(svg, text):
    x = float(re.search(rf'<text x="([\d.]+)"[^>]*>{text}</text>', svg)[1])
    steps = re.findall(r'<rect x="([\d.]+)"[^>]*rgb\((.*?)\)', svg)
    return np.array([rgb for left, rgb in steps if float(left) <= x][-1].split(","), float) / 255


def test_a_bar_has_the_colour_of_the_map_at_each_tick():
    page = Page("Dose")
    page.add_colour_bars(build_heat_map_bar("Dose <a> (Gy)", 63))
    assert "Dose &lt;a&gt; (Gy)" in page.html()
    assert ">80<" not in page.html()
    for dose in (20, 40, 60):
        expected = blend_heat_map(np.zeros(1), np.array([dose / 63]))[0]
        assert get_tick_colour(page.html(), dose) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("stored_offset", [0, 1024])
def test_a_cts_bar_is_in_hounsfield_units(stored_offset):
    values = np.full((40, 40, 40), -1000.0 + stored_offset, np.float32)
    values[8:32, 8:32, 8:32] = stored_offset
    windowed = WindowedVolume(Volume(values, Grid.from_centre((40, 40, 40), 5 * np.eye(3), (0, 0, 0))))
    svg = windowed.build_colour_bar().to_svg()
    assert "CT (HU)" in svg
    assert get_tick_colour(svg, 0) == pytest.approx([windowed.sample(np.zeros((1, 3)))[0]] * 3, abs=0.03)


def create_page(note):
    page = Page("A <title>", compact=True)
    page.start_part("note")
    page.add_note(note)
    page.start_part("end")
    page.add_heading("End")
    return page


def test_a_stored_part_is_replaced_in_its_position():
    page = Page.from_json(create_page("old").to_json())
    assert page.html() == create_page("old").html()
    page.replace_part("note", create_page("<new>").parts["note"])
    assert page.html() == create_page("<new>").html()


def test_unknown_and_duplicate_keys_are_refused():
    with pytest.raises(KeyError, match="no part"):
        create_page("").replace_part("missing", "")
    with pytest.raises(KeyError, match="already"):
        create_page("").start_part("note")
