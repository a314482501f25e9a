"""`regressor=` in single tests and screens."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from distkern import screen
from distkern.independence import conditional_hsic


def compute_confounder(features):
    """Too rough for any built-in learner."""
    return np.sin(30 * features[:, 0] * features[:, 1] + 20 * features[:, 2] ** 2)


class KnownShape:
    def fit(self, features, target):
        self.coefficients = np.polyfit(compute_confounder(features), target, 1)

    def predict(self, features):
        return np.polyval(self.coefficients, compute_confounder(features))


class Callback:
    def __init__(self, function):
        self.function = function

    def fit(self, features, target):
        self.training = features, target

    def predict(self, features):
        return self.function(*self.training, features)


def simulate_blocks(seed=0):
    rng = np.random.default_rng(seed)
    given = rng.normal(size=(300, 3))
    x, y = compute_confounder(given) + rng.normal(size=(2, 300)) / 2
    return x, y, given


def test_predictions_remove_a_confounder_and_keep_the_power():
    x, y, given = simulate_blocks()
    regressor = KnownShape()
    assert conditional_hsic(x, y, given=given).pvalue < 1e-6
    assert conditional_hsic(x, y, given=given, regressor=regressor).pvalue > 0.01
    assert conditional_hsic(x, y + x, given=given, regressor=regressor).pvalue < 1e-6
    assert not vars(regressor)


def test_each_row_is_predicted_once_by_a_model_that_did_not_see_it():
    x, y, given = simulate_blocks()
    predicted = []

    def predict(training_features, target, features):
        assert not np.isin(features[:, 0], training_features[:, 0]).any()
        assert features.shape[1] == 4 and (features[:, 1:].sum(1) == 1).all()
        predicted.extend(features[:, 0])
        return np.zeros(len(features))

    covariates = {"age": given[:, 0], "site": np.tile(list("abc"), 100)}
    conditional_hsic(x, y, given=covariates, regressor=Callback(predict))
    assert sorted(predicted) == sorted([*given[:, 0], *given[:, 0]])


def test_folds_do_not_depend_on_row_order():
    x, y, given = simulate_blocks()
    expected = conditional_hsic(x, y, given=given, regressor=KnownShape()).pvalue
    result = conditional_hsic(x[::-1], y[::-1], given=given[::-1], regressor=KnownShape())
    assert result.pvalue == pytest.approx(expected, rel=1e-6)


def test_screen_matches_single_test():
    x, y, given = simulate_blocks()
    keywords = {"given": given, "regressor": KnownShape()}
    expected = conditional_hsic(x, y, **keywords).pvalue
    with ThreadPoolExecutor(2) as pool:
        for executor in (None, pool):
            result = screen.columns(
                x[:, None], y, test="conditional_hsic", executor=executor, **keywords
            )
            assert result.pvalue.tolist() == [expected]


@pytest.mark.parametrize(
    ("regressor", "error", "message"),
    [
        ("forest", TypeError, "regressor must have the methods fit and predict"),
        (KnownShape, TypeError, "regressor must be an instance"),
        (Callback(lambda *_: 1 / 0), ZeroDivisionError, "division by zero"),
        (Callback(lambda *_: [1.0]), ValueError, "regressor returned 1 predictions for 60 rows"),
        (Callback(lambda *data: data[2][:, 0] * np.nan), ValueError, "regressor predicted NaN"),
    ],
)
def test_bad_regressor_raises(regressor, error, message):
    x, y, given = simulate_blocks()
    with pytest.raises(error, match=message):
        conditional_hsic(x, y, given=given, regressor=regressor)
    with pytest.raises(error, match=message):
        screen.columns(x[:, None], y, test="conditional_hsic", given=given, regressor=regressor)


def test_other_screens_take_no_regressor():
    with pytest.raises(TypeError, match="hsic takes no keyword 'regressor'"):
        screen.pairs(simulate_blocks()[2], test="hsic", regressor=KnownShape())
