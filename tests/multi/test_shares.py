from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from llamafit.multi import shares

FEW = settings(max_examples=settings().max_examples // 3)
SIZES = st.dictionaries(st.sampled_from("abcdef"), st.integers(0, 20), min_size=1)
COUNTS = st.integers(1, 6)


def worst(sizes, count):
    return max(map(sum, combinations(sizes, min(count, len(sizes)))))


@FEW
@given(SIZES, COUNTS, st.integers(1, 60))
def test_the_level_is_the_highest_under_which_every_set_fits(sizes, count, capacity):
    level = shares.level_bytes(sizes, (), count, capacity)
    assert worst([min(size, level) for size in sizes.values()], count) <= capacity
    if worst(sizes.values(), count) > capacity:
        assert worst([min(size, level + 1) for size in sizes.values()], count) > capacity


def test_what_a_model_does_not_want_goes_to_the_others():
    sizes, wanted = {"a": 10, "b": 2, "c": 2}, {"a": 50, "b": 50, "c": 1}
    assert shares.fair_shares(sizes, wanted, 3, 25) == {"a": 15, "b": 7, "c": 3}


@FEW
@given(SIZES, COUNTS)
def test_the_largest_sets_are_those_that_a_full_search_finds(sizes, most):
    groups = (set(group) for count in range(1, most + 1) for group in combinations(sizes, count))
    fitting = [group for group in groups if sum(sizes[name] for name in group) <= 25]
    expected = [group for group in fitting if not any(group < other for other in fitting)]
    sizes_by_model = {name: {"card": size} for name, size in sizes.items()}
    found = shares.largest_sets(sizes_by_model, {"card": 25}, most)
    assert sorted(map(sorted, found)) == sorted(map(sorted, expected))
