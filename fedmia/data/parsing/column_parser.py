"""Parses the columns of one `RawTable`. The decimal mark is inferred separately for each file."""

import pyarrow as pa
import pyarrow.compute as pc

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import InputError
from fedmia.data.parsing.columns import (
    ValueParseError,
    check_finite,
    find_decimal_marks,
    parse_decimal_text,
    reject_malformed_numbers,
    reject_numeric_codes,
    reject_spreadsheet_errors,
)
from fedmia.data.parsing.dates import parse_dates
from fedmia.data.raw_table import RawTable, is_text, normalize_name
from fedmia.data.settings import DataSettings


class ColumnParser:
    """Parses numbers and dates. Unambiguous columns determine the decimal mark of the others.

    Args:
        raw_table: The source of `columns`.
        columns: The columns that may be numeric, with nulls for missing values.
        row_numbers: The source row number of each value, for error messages.
        settings: The `[data]` section.

    Attributes:
        date_columns: The columns that `parse_numbers` has parsed as dates.
    """

    def __init__(
        self,
        raw_table: RawTable,
        columns: dict[str, pa.Array],
        row_numbers: IntArray,
        settings: DataSettings,
    ) -> None:
        self._raw_table = raw_table
        self._columns = columns
        self._row_numbers = row_numbers
        self._allowed_marks = frozenset(settings.decimal or ".,")
        self._date_order = settings.dates
        self._marks_by_column = {
            name: find_decimal_marks(column) & self._allowed_marks
            for name, column in columns.items()
            if is_text(column)
        }
        self._unambiguous_marks = {
            min(marks) for marks in self._marks_by_column.values() if len(marks) == 1
        }
        self._declared_numeric = {*map(normalize_name, settings.numeric)}
        self.date_columns: set[str] = set()

    def parse_numbers(self, name: str) -> FloatArray | None:
        """Parse column `name` as numbers, or as dates in days since 1970.

        Returns:
            Shape (rows,), with NaN for missing values, or None if the column is categorical.

        Raises:
            InputError: A value is malformed or ambiguous.
        """
        values = self._columns[name]
        try:
            if not is_text(values):
                numbers: FloatArray = values.cast(pa.float64(), safe=False).to_numpy(False)
                check_finite(numbers)
                return numbers
            if self._marks_by_column[name]:
                numbers = parse_decimal_text(values, self._select_decimal_marks(name))
                if normalize_name(name) not in self._declared_numeric:
                    reject_numeric_codes(name, values, numbers)
                return numbers
            days = parse_dates(values, self._date_order)
            if days is None:
                reject_malformed_numbers(values, self._allowed_marks)
            else:
                self.date_columns.add(name)
        except ValueParseError as error:
            raise self._locate_error(name, values, error) from None
        return days

    def check_categories(self, name: str, values: pa.Array) -> None:
        """Raise `InputError` if the text `values` of column `name` contain a spreadsheet error."""
        try:
            reject_spreadsheet_errors(values)
        except ValueParseError as error:
            raise self._locate_error(name, values, error) from None

    def _locate_error(self, name: str, values: pa.Array, error: ValueParseError) -> InputError:
        row_number = self._row_numbers[error.row_index]
        location = f"{self._raw_table.origin}, row {row_number}, column '{name}'"
        return InputError(f"{location}: '{values[error.row_index]}' {error}")

    def _select_decimal_marks(self, name: str) -> frozenset[str]:
        marks = self._marks_by_column[name]
        if self._unambiguous_marks:
            return marks & self._unambiguous_marks or marks
        has_commas = pc.any(pc.match_substring(self._columns[name], ",")).as_py()
        return frozenset(".") if self._raw_table.is_comma_separated and not has_commas else marks
