"""Dates and times of day: their formats as text, and their time zones."""

import datetime
import warnings

import pandas as pd
from pandas.api.types import infer_dtype
from pandas.tseries.api import guess_datetime_format

from bnnz._core.errors import warn

ISO = "ISO8601"
TIME_FORMATS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
_MONTH_FORMATS = ("%b %Y", "%B %Y", "%b-%Y", "%m/%Y", "%Y %b")  # pandas guesses none of these
ANY_ZONE = "any"  # format 2 saved no zone, and reads each time by its own local clock
DAY = pd.Timedelta(days=1)
_NUM_EXAMPLES = 20  # from which formats are guessed. One would not do: "May" is also a full name


def find_format(where: str, texts: pd.Series) -> str | None:
    """The format in which at least half of these distinct texts are dates or times, if any.

    Raises:
        ValueError: If two formats fit equally well and disagree, as they do on 01/02/2020.
    """
    examples = texts.iloc[:: -(-len(texts) // _NUM_EXAMPLES)]
    with warnings.catch_warnings(action="ignore"):  # that a guess has overruled `dayfirst`
        guesses = [
            guess_datetime_format(text, first) for text in examples for first in (False, True)
        ]
    # No convention puts the day between the year and the month.
    usual = (f for f in guesses if f and "%Y" in f and (f[:2], f[3:5]) != ("%Y", "%d"))
    readings = {
        f: _parse(texts, f) for f in dict.fromkeys([ISO, *usual, *_MONTH_FORMATS, *TIME_FORMATS])
    }
    best = max(readings, key=lambda name: readings[name].count())
    if readings[best].count() < len(texts) / 2:
        return None
    for other in readings.values():
        differs = (other - readings[best]).abs() > pd.Timedelta(0)
        if other.count() == readings[best].count() and differs.any():
            raise ValueError(
                f"{where} holds dates as text, such as {texts[differs].iloc[0]!r}, that could have "
                "the day or the month first. Convert it with pandas.to_datetime and a format."
            )
    return best


def as_dates(where: str, values: pd.Series, training_format: str | None = None) -> pd.Series:
    """The column with a datetime dtype, which has a zone if the values have one.

    Text may be in ISO 8601, in the training column's format, or in any other unambiguous one.
    """
    if values.dtype.kind == "M":
        return values
    if (kind := infer_dtype(values)) == "period":
        return pd.Series(pd.PeriodIndex(values).to_timestamp())
    texts = values.dropna().astype(str).astype(object)
    distinct = texts.drop_duplicates()
    known = (f for f in (ISO, training_format) if f and _parse(distinct, f).notna().all())
    chosen = next(known, None) or find_format(where, distinct) or training_format or ISO
    dates = _parse(texts, chosen)
    if dates.isna().any():
        row = dates.isna().idxmax()
        raise ValueError(
            f"{where} must hold dates in one format. Row {row} holds {values[row]!r}. Correct such "
            "values or leave them blank, or convert the column with pandas.to_datetime or "
            ".astype('category')."
        )
    zone = _zone_of(where, values[distinct.index] if kind == "datetime" else distinct, chosen)
    return dates.dt.tz_convert(zone).reindex(values.index)


def as_times(where: str, values: pd.Series) -> pd.Series:
    """Times of day, as fractions of a day."""
    texts = values.dropna().astype(str).astype(object)
    times = _parse(texts, TIME_FORMATS[0])
    for other in TIME_FORMATS[1:]:
        times = times.combine_first(_parse(texts[times.isna()], other))
    if times.isna().any():
        row = times.isna().idxmax()
        raise ValueError(
            f"{where} must hold times of day, such as 14:30. Row {row} holds {values[row]!r}. "
            "Convert durations with pandas.to_timedelta."
        )
    return ((times - times.dt.normalize()) / DAY).reindex(values.index)


def zone_name(dates: pd.Series) -> str | None:
    """The name of the column's time zone, or else of its offset from UTC, or None."""
    if (zone := dates.dt.tz) is None:
        return None
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # of zoneinfo, or of pytz
    return name or str(datetime.timezone(dates.min().utcoffset()))


def days_since_1970(where: str, dates: pd.Series, zone: str | None) -> pd.Series:
    """By the clock of the training column's zone, in which its daily cycle was learned."""
    has_zone = dates.dt.tz is not None
    if zone != ANY_ZONE and dates.notna().any():
        if has_zone and zone is None:
            raise ValueError(
                f"{where} has a time zone, but had none in training. Convert it to the zone of "
                "the training times, and then remove the zone: "
                ".dt.tz_convert(zone).dt.tz_localize(None)."
            )
        if has_zone:
            dates = dates.dt.tz_convert(zone)
        elif zone is not None:
            warn(
                f"{where} has no time zone, so it is read as local time in {zone}, the zone of "
                "the training column. Give it its zone with .dt.tz_localize."
            )
    return (dates.dt.tz_localize(None) - pd.Timestamp("1970-01-01")) / DAY


def _parse(texts: pd.Series, date_format: str) -> pd.Series:
    return pd.to_datetime(texts, format=date_format, utc=True, errors="coerce")


def _zone_of(where: str, values: pd.Series, date_format: str) -> datetime.tzinfo | None:
    """The zone that all the values share, or if daylight saving varies it, their least offset."""
    if date_format != ISO:
        return datetime.UTC if "%z" in date_format.lower() else None
    stamps = [pd.Timestamp(value) for value in values]
    zones = {stamp.tzinfo for stamp in stamps}
    if len(zones) <= 1:
        return next(iter(zones), None)
    if None in zones:
        row = values.index[[stamp.tzinfo for stamp in stamps].index(None)]
        raise ValueError(
            f"{where} mixes times with and without a time zone: row {row} holds {values[row]!r}. "
            "Give each its zone."
        )
    return datetime.timezone(min(stamp.utcoffset() for stamp in stamps))
