import pytest

from benchmarks.published_speeds import ROWS, estimate


@pytest.mark.parametrize(
    "row", [row for row in ROWS if not row[6]], ids=lambda row: f"{row[0]} {row[4]}"
)
def test_full_offload_estimates_are_near_published_speeds(row):
    assert estimate(*row[1:-1]) == pytest.approx(row[-1], rel=0.35)
