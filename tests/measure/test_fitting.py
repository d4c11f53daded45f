import pytest

from llamafit.measure.fitting import fit

DOUBTS = {"ram": 1.0, "card": 0.3, "unused": 1.0}


def fitted(loads, ram, card):
    """Each load is the seconds that RAM and the card would take at factors of 1."""

    def predict(factors):
        return [a / factors.get("ram", 1) + b / factors.get("card", 1) + 0.01 for a, b in loads]

    return fit(DOUBTS, predict, predict({"ram": ram, "card": card}))


@pytest.mark.parametrize(("ram", "card"), [(0.5, 1.5), (0.02, 1), (3, 0.8)])
def test_two_different_loads_tell_two_figures_apart(ram, card):
    expected = {"ram": pytest.approx(ram, rel=0.05), "card": pytest.approx(card, rel=0.05)}
    assert fitted([(0, 1), (1, 0.5)], ram, card) == expected


def test_of_two_figures_that_cannot_be_told_apart_the_more_doubtful_is_fitted():
    assert fitted([(1, 1), (2, 2)], 0.5, 1) == {"ram": pytest.approx(0.5, rel=0.02)}


def test_the_figure_that_takes_nearly_all_the_time_is_fitted_alone():
    assert fitted([(1, 0.05)], 0.5, 1) == {"ram": pytest.approx(0.5, rel=0.1)}
