"""A table's columns survive in a result that has variables of the same names."""

import pytest

from tests.helpers import make_seasonal_cube


@pytest.mark.parametrize(
    ("method", "column"), [("extract_phenology", "quality"), ("detect_changes", "score")]
)
def test_a_column_named_like_a_result_gets_a_prefix(method, column):
    cube = make_seasonal_cube(70, (1, 3), step=12)
    table = cube.stack(sample=("y", "x"), create_index=False).transpose("sample", ...)
    result = getattr(table.assign_coords({column: ("sample", list("abc"))}).sits, method)()
    assert column in result.data_vars
    assert list(result[f"field_{column}"]) == list("abc")
