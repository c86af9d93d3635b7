"""What a column holds: numbers, categories, dates or times of day.

The dtype decides, and only text is ambiguous. Text takes the type that pandas can parse it as, and
is otherwise a category. Text that pandas cannot parse, and whose information would be lost as a
category, is refused.
"""

import string

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from bnnz._tables import arrays, dates, frames

NUMBER, CATEGORY, DATE, TIME, EMPTY = "number", "category", "date", "time", "empty"
_KINDS = dict.fromkeys(("date", "datetime", "datetime64", "period"), DATE) | {"time": TIME}
_RARE = 5  # a level with fewer rows says little about its own effect
_MOST_CODES = 12  # more whole numbers than this beside some text, such as "?", are amounts
_SEPARATORS = str.maketrans("", "", " \u00a0\u202f.,'/:%$€£¥")
_SIGNS = "+-\u2212<>()"
_IF_CODES = "If its values are categories, say so with .astype('category')."


def cleaned(column: pd.Series) -> pd.Series:
    """The column indexed by position, with no space around text. Blank text is missing."""
    column = column.reset_index(drop=True)
    has_dates = pd.api.types.is_datetime64_dtype(column) or isinstance(
        column.dtype, pd.DatetimeTZDtype
    )
    if column.dtype.kind in "biuf" or (has_dates and not isinstance(column.dtype, pd.ArrowDtype)):
        return column
    values = ((v.strip() or None) if isinstance(v, str) else v for v in column.astype(object))
    objects = pd.Series(list(values), dtype=object)
    return objects.where(objects.notna(), None)


def kind_of(where: str, column: pd.Series, values: pd.Series) -> tuple[str, str | None]:
    """The kind of a training column with these `cleaned` values, and the format of any dates."""
    if not len(present := values.dropna()):
        return EMPTY, None
    if frames.is_categorical(column):
        return CATEGORY, None
    if not _has_text(present):
        return _KINDS.get(infer_dtype(present), NUMBER), None
    texts = present.astype(str).astype(object)
    distinct = texts.drop_duplicates()
    is_number = pd.to_numeric(distinct, errors="coerce").notna()
    if is_number.all():  # unless they are codes with leading zeros, such as postcodes
        is_padded = any(text[0] == "0" and text[1:2].isdigit() for text in distinct)
        return CATEGORY if is_padded else NUMBER, None
    if is_number.mean() < 0.5 and (date_format := dates.find_format(where, distinct)):
        return (TIME, None) if date_format in dates.TIME_FORMATS else (DATE, date_format)
    _refuse_numerals(where, distinct, is_number)
    if len(amounts := rare_texts(texts).loc[lambda rare: rare.map(_has_numeral)]) > len(texts) / 2:
        raise ValueError(
            f"{where} seems to hold amounts or dates as text: row {amounts.index[0]} holds "
            f"{amounts.iloc[0]!r}, and most of its values are too rare to serve as categories. "
            "Remove any unit, and convert it with pandas.to_numeric or pandas.to_datetime. If it "
            f"only names the rows, drop it. {_IF_CODES}"
        )
    return CATEGORY, None


def rare_texts(texts: pd.Series) -> pd.Series:
    """The rows whose text is rare. Among a handful of levels, two or three rows are enough."""
    counts = texts.value_counts()
    return texts[texts.map(counts) < min(_RARE, np.sqrt(len(counts)))]


def as_floats(where: str, values: pd.Series) -> pd.Series:
    """A `cleaned` column of numbers, flags, durations in days, or numbers as text."""
    if infer_dtype(values) == "timedelta":
        values = pd.to_timedelta(values) / dates.DAY
    elif _has_text(values):
        numbers = pd.to_numeric(values, errors="coerce")
        values = values.where(numbers.isna(), numbers)
    return pd.Series(arrays.numeric_column(where, values.to_numpy(), True), dtype=float)


def _has_text(values: pd.Series) -> bool:
    return values.dtype == object and any(isinstance(value, str) for value in values)


def _refuse_numerals(where: str, distinct: pd.Series, is_number: pd.Series) -> None:
    """Numbers that pandas cannot parse, such as "1,5" or "$900", or that stand beside "?"."""
    numerals = distinct[distinct.map(_is_numeral) | is_number]
    are_codes = len(numerals) <= _MOST_CODES and all(t.strip(_SIGNS).isdigit() for t in numerals)
    if len(numerals) > len(distinct) / 2 and not are_codes:
        row = is_number.idxmin()
        raise ValueError(
            f"{where} holds numbers as text: row {row} holds {distinct[row]!r}. Convert amounts "
            "with read_csv's decimal, thousands and na_values, dates with pandas.to_datetime and "
            f"a format, and durations with pandas.to_timedelta. {_IF_CODES}"
        )


def _is_numeral(text: str) -> bool:
    return text.translate(_SEPARATORS).strip(_SIGNS).isdigit()


def _has_numeral(text: str) -> bool:
    """As "USD 120" and "12kg" have, and "S017" has not."""
    return any(_is_numeral(word.rstrip(string.ascii_letters + "/°")) for word in text.split())
