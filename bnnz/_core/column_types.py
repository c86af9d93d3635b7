"""What a column holds: numbers, categories or dates, however it was saved or typed."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from bnnz._core import tables
from bnnz._core.errors import warn

NUMBER, CATEGORY, DATE = "number", "category", "date"
_DATES = ("date", "datetime", "datetime64", "period")
_DAY = pd.Timedelta(days=1)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
_OTHER_DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T].*)?|\d{1,2}[ -][A-Za-z]{3,}[ -]\d{2,4}"
)
# With a sign, a currency, separators or an exponent: "1,5", "$1 200", "(30)", "12%", "<0.1".
_NUMERAL = re.compile(r"[-+\u2212<>(\s$€£¥]*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[\s%$€£¥)]*")
_QUANTITY = re.compile(_NUMERAL.pattern + r"(?:[^\W\d]|[°/²³ ]){1,6}")  # "3475 g", "12km/h"
_FEW = 8  # no more distinct ones than this are categories, as "1st" and "2nd" are
_MOSTLY = 0.5  # of a column's distinct texts, or of its rows


def kind_of(where: str, column: pd.Series) -> str:
    """The kind of a training column.

    Raises:
        ValueError: For numbers, or dates in no certain order, that were read as text.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return CATEGORY
    if infer_dtype(column) in _DATES:
        return DATE
    values = _trimmed(column).dropna()
    if not values.map(lambda value: isinstance(value, str)).any():
        return NUMBER
    texts = values.astype(str)
    if texts.str.fullmatch(_ISO_DATE).all():
        return DATE
    for pattern, what, advice in (
        (_OTHER_DATE, "dates", "pandas.to_datetime, and give its format"),
        (_NUMERAL, "numbers", "pandas.to_numeric, or read_csv's decimal, thousands and na_values"),
    ):
        fits = texts.str.fullmatch(pattern)
        if max(fits.mean(), fits[~texts.duplicated()].mean()) > _MOSTLY:
            odd = ~fits if what == "dates" else pd.to_numeric(texts, errors="coerce").isna()
            row = odd.idxmax()
            raise ValueError(
                f"{where} holds {what} as text: row {row} holds {values[row]!r}. Convert it with "
                f"{advice}. If they are codes, use .astype('category')."
            )
    distinct = texts.drop_duplicates()
    if (fits := distinct.str.fullmatch(_QUANTITY)).sum() > max(_FEW, _MOSTLY * len(distinct)):
        raise ValueError(
            f"{where} holds numbers with a unit: row {fits.idxmax()} holds "
            f"{distinct[fits.idxmax()]!r}. Remove the unit, and convert it with pandas.to_numeric. "
            "If they are codes, use .astype('category')."
        )
    warn_of_twins(where, distinct)
    return CATEGORY


def values_of(where: str, column: pd.Series, kind: str) -> pd.Series:
    """Its categories, its numbers, or its days since 1970 by the local clock. A gap is NaN."""
    if kind == CATEGORY:
        return _trimmed(column)
    if column.dtype.kind == "m":
        column = column / _DAY
    if kind == NUMBER:
        column = column if column.dtype.kind in "biuf" else _trimmed(column)
        return pd.Series(tables.numeric_column(where, column.to_numpy(), True), dtype=float)
    return (dates_of(where, column) - pd.Timestamp("1970-01-01")) / _DAY


def dates_of(where: str, column: pd.Series) -> pd.Series:
    """Its dates, by the local clock. A gap is NaT."""
    if infer_dtype(column) == "period":
        column = pd.Series(pd.PeriodIndex(column).to_timestamp())
    values = _trimmed(column)
    problem = f"{where} must hold dates. Convert it with pandas.to_datetime."
    try:
        dates = pd.to_datetime(values, format="ISO8601", errors="coerce").dt.tz_localize(None)
    except (TypeError, ValueError) as error:
        raise ValueError(problem) from error
    if (odd := dates.isna() & values.notna()).any():
        raise ValueError(f"{problem} Row {odd.idxmax()} holds {values[odd.idxmax()]!r}.")
    return dates


def warn_of_twins(where: str, texts: Iterable[Any]) -> None:
    """Name any distinct texts that differ only in case, or in the space around them."""
    distinct = pd.Series([text for text in texts if isinstance(text, str)], dtype=object)
    plain = distinct.map(lambda text: text.strip().casefold())
    if (is_repeat := plain.duplicated()).any():
        twins = distinct[plain == plain[is_repeat.idxmax()]].tolist()
        warn(
            f"{where} holds {twins}, which count as different. If they are one, mend them with "
            ".str.strip() and .str.lower()."
        )


def _trimmed(column: pd.Series) -> pd.Series:
    """Indexed by position, with no space around text. Blank text is a gap."""
    values = [(v.strip() or np.nan) if isinstance(v, str) else v for v in column.astype(object)]
    return pd.Series(values, dtype=object)
