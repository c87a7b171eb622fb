import base64
import io
import re

import numpy as np
import pytest
from matplotlib.image import imread

import geohsi
from geohsi.labels.points import build_points
from tests.helpers import make_raster, make_seasonal_cube

ROWS, COLUMNS = np.array([0, 5]), np.array([12, 3])


def make_scene(**grid):
    """Return a dark scene in which only the points are bright, each in its own band."""
    values = np.zeros((4, 9, 14), "f4")
    values[[2, 1], ROWS, COLUMNS] = 1
    return geohsi.open_scene(make_raster(values, wavelength=("band", [470, 550, 650, 850]), **grid))


def write_articles(points, source, tmp_path, **options):
    geohsi.write_point_sheet(points, source, tmp_path / "sheet.html", **options)
    page = (tmp_path / "sheet.html").read_text(encoding="utf-8")
    return page, re.findall("<article>(.*?)</article>", page, re.S)


def extract_chips(article):
    encoded = re.findall('base64,([^"]*)"', article)
    return [imread(io.BytesIO(base64.b64decode(data))) for data in encoded]


@pytest.mark.parametrize("grid", [{}, {"transform": None, "crs": None}], ids=["UTM", "pixels"])
def test_each_point_has_centred_chips_and_its_own_spectrum(grid, tmp_path):
    scene = make_scene(**grid)
    points = build_points(ROWS, COLUMNS, scene)
    points = points.to_crs(4326) if points.crs else points
    _, articles = write_articles(points, scene.chunk(x=5), tmp_path, chip_size=5)
    (first, _), (second, _) = map(extract_chips, articles)
    assert np.argwhere(first[..., :3]).tolist() == [[2, 2, 0]]
    assert np.argwhere(second[..., :3]).tolist() == [[2, 2, 1]]
    assert np.argwhere(first[..., 3]).tolist() == [[i, j] for i in (2, 3, 4) for j in range(4)]
    assert 'd="M0 300h0L211 300L474 0L1000 300"' in articles[0]
    assert 'd="M0 300h0L211 0L474 300L1000 300"' in articles[1]


def test_text_is_escaped_and_strata_are_hidden(tmp_path):
    scene, text = make_scene(), "<script>道路</script>"
    columns = {"label": [text, None], text: 0.123456, "stratum": 7}
    points = build_points(ROWS, COLUMNS, scene).assign(**columns)
    page, _ = write_articles(points, scene, tmp_path, title=text)
    assert not re.search(r"<script|https?:|stratum", page)
    assert "<th>label</th><td>&lt;script&gt;道路&lt;/script&gt;</td>" in page
    assert "<td>0.1235</td>" in page


@pytest.mark.parametrize("is_table", [False, True])
def test_a_series_has_a_dot_for_each_clear_date(is_table, tmp_path):
    cube = make_seasonal_cube()
    source = cube.stack(sample=("y", "x")).reset_index("sample") if is_table else cube
    positions = (ROWS * 14 + COLUMNS, 0 * ROWS) if is_table else (ROWS, COLUMNS)
    page, articles = write_articles(build_points(*positions, source), source, tmp_path)
    dots = re.search('class="dots" d="([^"]*)"', articles[1])[1]
    assert dots.count("M") == cube[:, 0, 5, 3].count()
    assert len(extract_chips(articles[1])) == (0 if is_table else 2)
    assert "NDVI" in page


def test_points_outside_the_scene_and_an_existing_file_are_refused(tmp_path):
    scene = make_scene()
    points = build_points(ROWS, COLUMNS, scene)
    with pytest.raises(geohsi.GeohsiError, match="1 of 2 points lie outside the source: number 2"):
        write_articles(points, scene.isel(x=slice(4, None)), tmp_path)
    write_articles(points, scene, tmp_path)
    with pytest.raises(geohsi.GeohsiError, match="overwrite=True"):
        write_articles(points, scene, tmp_path)
