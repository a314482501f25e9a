"""Python's date, datetime and timedelta objects are numeric wherever datetime64 is."""

from datetime import date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

from distkern import equality, independence

DAYS = np.random.default_rng(0).choice(400, 30, replace=False)
VALUES = DAYS / 200 + np.random.default_rng(1).standard_normal(30)
CONVERTERS = {
    "date": lambda day: date(2020, 1, 1) + timedelta(day),
    "date beyond the nanosecond range": lambda day: date(1200, 1, 1) + timedelta(day),
    "naive datetime": lambda day: datetime(2020, 1, 1) + timedelta(microseconds=day),
    "aware datetime": lambda day: (
        datetime(2020, 1, 1, tzinfo=timezone.utc) + timedelta(minutes=day)
    ).astimezone(timezone(timedelta(hours=day % 5))),
    "timedelta": timedelta,
    "nanosecond timestamp": lambda day: pd.Timestamp("2020-01-01") + pd.Timedelta(day, "ns"),
}


def convert_days(kind):
    return list(map(CONVERTERS[kind], DAYS.tolist()))


def compute_dcor(times, **options):
    return independence.distance_correlation(times, VALUES, metric="standardized", **options)


@pytest.mark.parametrize("kind", CONVERTERS)
@pytest.mark.parametrize("container", [list, lambda times: pd.Series(times, dtype=object)])
def test_standardized_metric_reads_time_objects_as_numbers(kind, container):
    assert compute_dcor(container(convert_days(kind))) == pytest.approx(compute_dcor(DAYS * 1.0))


@pytest.mark.parametrize("kind", CONVERTERS)
def test_time_objects_in_given_are_a_linear_covariate(kind):
    actual, expected = (
        equality.permanova(VALUES, groups=np.arange(30) % 2, given=given, calibration=None)
        for given in (convert_days(kind), DAYS * 1.0)
    )
    assert actual.df == (1, 27)
    assert actual.statistic == pytest.approx(expected.statistic)


@pytest.mark.parametrize("missing_value", [None, np.nan, pd.NaT])
def test_missing_dates_are_omitted(missing_value):
    actual = compute_dcor([missing_value, *convert_days("date")[1:]], nan_policy="omit")
    assert actual == pytest.approx(compute_dcor(np.r_[np.nan, DAYS[1:]], nan_policy="omit"))


def test_date_objects_and_datetime64_samples_share_one_scale():
    dates = convert_days("date")
    actual, expected = (
        equality.energy_distance(*samples, metric="standardized", calibration=None).statistic
        for samples in ((dates[:12], np.array(dates[12:], "M8[D]")), np.split(DAYS * 1.0, [12]))
    )
    assert actual == pytest.approx(expected)


def test_categorical_dates_are_labels():
    dates = pd.Categorical([date(2020, 1, 1 + day % 3) for day in DAYS.tolist()])
    assert compute_dcor(dates) == pytest.approx(compute_dcor(np.array(list("abc"))[DAYS % 3]))


def test_mixed_naive_and_aware_datetimes_raise_type_error():
    times = convert_days("naive datetime")[:15] + convert_days("aware datetime")[15:]
    with pytest.raises(TypeError, match="without a time zone and times with a zone"):
        compute_dcor(times)
