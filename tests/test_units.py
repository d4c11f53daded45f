import pytest

from llamafit.units import GIB, MIB, parse_size, parse_sizes, parse_tokens


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *((typed, 24 * GIB) for typed in ("24G", "24GB", "24 GiB", " 24g ", "24576MiB", "24,576M")),
        ("7.5g", 7680 * MIB),
        ("7,5G", 7680 * MIB),
        ("80%", 8 * GIB),
        ("0", 0),
    ],
)
def test_sizes(typed, size):
    assert parse_size(typed).of(10 * GIB) == size


@pytest.mark.parametrize("typed", ["", "24", "G", "-1G", "1e9G", "nan", "101%", "1,500G", "2 4G"])
def test_what_would_be_a_guess_is_no_size(typed):
    with pytest.raises(ValueError):
        parse_size(typed)


def test_a_comma_separates_after_a_unit_and_is_decimal_after_a_digit():
    assert [size.size_bytes for size in parse_sizes("7,5G,0G,8G")] == [7680 * MIB, 0, 8 * GIB]


@pytest.mark.parametrize("typed", ["32768", "32k", "32K", "32,768", "32_768"])
def test_tokens(typed):
    assert parse_tokens(typed) == 32768
