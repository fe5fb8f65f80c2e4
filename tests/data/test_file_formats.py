"""Statistical packages' files, workbooks, and unusual Parquet, NumPy and CSV files."""

import datetime
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlsxwriter

from fedmia.core.errors import InputError
from fedmia.data import raw_table
from fedmia.data.records import load_records
from fedmia.data.settings import DataSettings

FRAME = pd.DataFrame(
    {
        "age": [20.5, 40, np.nan, 60],
        "seen": [datetime.date(1970, 1, day) for day in (2, 3, 4, 5)],
        "ward": ["east", "west", "", "west"],
        "ill": [1, 0, 0, 1],
    }
)
ARFF = """% A comment
@RELATION visits
@attribute 'age' integer
@attribute seen date "yyyy-MM-dd"
@attribute ward string
@attribute stage {3, 1, 'Zürich II'}
@attribute ill {0,1}
@data
20.5,1970-01-02,east,3,1
40, 1970-01-03, 'west', 'Zürich II', 0
{0 ?, 1 1970-01-04, 2 ?}
60,1970-01-05,west,1,1
"""
WRITERS = {
    "a.dta": pyreadstat.write_dta,
    "a.sav": pyreadstat.write_sav,
    "a.zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    "a.xpt": pyreadstat.write_xport,
    "a.arff": lambda frame, path: path.write_text(ARFF, encoding="utf-8"),
}


def read_records(path, **settings):
    return load_records(DataSettings(path=path, label="ill", **settings))


def decode_categories(column):
    return [column.names[code] if code >= 0 else None for code in column.codes]


@pytest.mark.parametrize("file_name", WRITERS)
def test_a_statistical_file_is_read_within_the_size_limit(tmp_path, monkeypatch, file_name):
    path = tmp_path / file_name
    WRITERS[file_name](FRAME, path)
    records = read_records(path)
    np.testing.assert_array_equal(records.features["age"], FRAME["age"])
    assert records.features["seen"].tolist() == records.row_numbers.tolist() == [1, 2, 3, 4]
    assert decode_categories(records.features["ward"]) == ["east", "west", None, "west"]
    assert decode_categories(records.label) == ["1", "0", "0", "1"]
    monkeypatch.setattr(raw_table, "MAX_VALUE_COUNT", 15)
    with pytest.raises(InputError, match="over the limit of 15"):
        read_records(path)


@pytest.mark.parametrize(
    ("suffix", "format_name"),
    [
        *[("dta", "Stata"), ("sav", "SPSS"), ("sas7bdat", "SAS"), ("xpt", "SAS"), ("arff", "ARFF")],
        *[("xls", "workbook"), ("xlsb", "workbook"), ("ods", "workbook")],
    ],
)
def test_corrupt_file_is_rejected_with_its_format(tmp_path, suffix, format_name):
    path = tmp_path / f"a.{suffix}"
    path.write_text("age,ill\n1,2\n")
    with pytest.raises(InputError, match=format_name):
        read_records(path)


@pytest.mark.parametrize("file_name", ["a.dta", "a.sav"])
def test_value_labels_and_declared_missing_values(tmp_path, file_name):
    is_stata = file_name == "a.dta"
    frame = pd.DataFrame(
        {
            "age": [20, 999, 40, 60],
            "race": [1, 2, 3, 3],
            "pain": [0, 4, 6, "a" if is_stata else 8],
            "ill": [1, 0, 0, 1],
        }
    )
    labels = {
        "age": {999: "Refused"},
        "race": {1: "Other", 2: "Other", 3: "Asian"},
        "pain": {0: "No pain"},
        "ill": {0: "no", 1: "yes"},
    }
    missing = (
        {"missing_user_values": {"pain": ["a"]}} if is_stata else {"missing_ranges": {"pain": [8]}}
    )
    path = tmp_path / file_name
    WRITERS[file_name](frame, path, variable_value_labels=labels, **missing)
    records = read_records(path)
    np.testing.assert_array_equal(records.features["age"], [20, np.nan, 40, 60])
    np.testing.assert_array_equal(records.features["pain"], [0, 4, 6, np.nan])
    assert records.features["race"].names == ("Asian", "Other (1)", "Other (2)")
    assert decode_categories(records.label) == ["yes", "no", "no", "yes"]
    assert "'Refused' are read as missing" in records.notes[0]
    features = read_records(path, numeric=["race"], missing=["2"], not_missing=["999"]).features
    np.testing.assert_array_equal(features["race"], [1, np.nan, 3, 3])
    assert features["age"][1] == 999


def test_arff_nominal_attributes_are_categories_and_errors_name_their_line(tmp_path):
    path = tmp_path / "a.arff"
    path.write_text(ARFF, encoding="utf-8")
    assert decode_categories(read_records(path).features["stage"]) == ["3", "Zürich II", "3", "1"]
    for invalid_row in ("60,1970-01-05,west,1,1,1", "6O,1970-01-05,west,1,1"):
        path.write_text(ARFF + invalid_row, encoding="utf-8")
        with pytest.raises(InputError, match="line 13: not valid ARFF"):
            read_records(path)


def test_an_opendocument_spreadsheet_is_read(tmp_path):
    def format_cell(value):
        kind = "string" if isinstance(value, str) else "float"
        attribute = "string-value" if kind == "string" else "value"
        return f'<table:table-cell office:value-type="{kind}" office:{attribute}="{value}"/>'

    rows = "".join(
        f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>"
        for row in [("age", "ill"), (20.5, 1), (40, 0)]
    )
    path = tmp_path / "a.ods"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="a">{rows}</table:table>')
    assert read_records(path).features["age"].tolist() == [20.5, 40]


@pytest.mark.parametrize(
    ("column_index", "error", "message"),
    [
        (0, "#DIV/0!", "column 'age': '#DIV/0!' is not a number"),
        (1, "#REF!", "column 'ward': '#REF!' is a spreadsheet error"),
        (2, "#NAME?", "column 'ill': '#NAME\\?' is a spreadsheet error"),
    ],
)
def test_formula_error_is_rejected_with_its_location(tmp_path, column_index, error, message):
    path = tmp_path / "a.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        worksheet = workbook.add_worksheet()
        for row_index, row in enumerate([("age", "ward", "ill"), *[(1, "a", 0), (2, "b", 1)] * 2]):
            worksheet.write_row(row_index, 0, row)
        worksheet.write_formula(2, column_index, "=1/0", value=error)
        worksheet.write_formula(4, 0, "=NA()", value="#N/A")
    with pytest.raises(InputError, match=f"row 3, {message}"):
        read_records(path)
    assert np.isnan(read_records(path, missing=[error]).features["age"][-1])


def test_empty_space_before_a_worksheets_cells_counts_toward_the_size_limit(tmp_path):
    path = tmp_path / "a.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet().write_row(1_000_000, 16_000, ["age", "ill"])
    with pytest.raises(InputError, match="cells are over the limit"):
        read_records(path)


@pytest.mark.parametrize("levels", [[3, 402, 3], [0.5, 2.5, 0.5], ["3", "402", "3"]])
def test_a_dictionary_column_holds_categories(tmp_path, levels):
    table = pa.table({"ward": pa.array(levels).dictionary_encode(), "ill": [0, 1, 1]})
    path = tmp_path / "a.parquet"
    pq.write_table(table, path)
    frame = table.to_pandas(types_mapper=pd.ArrowDtype)
    for records in (read_records(path), read_records(None, frame=frame)):
        assert decode_categories(records.features["ward"]) == list(map(str, levels))


@pytest.mark.parametrize("dtype", [">f8", ">i2", np.longdouble, np.float16, ">U3"])
def test_arrays_of_any_byte_order_and_precision_are_read(tmp_path, dtype):
    matrix = np.array([[1, 20], [3, 40]]).astype(dtype)
    path = tmp_path / "a.npz"
    np.savez(path, x=matrix, ill=np.array([0, 1], dtype=">i4"))
    assert read_records(path).features["x[1]"].tolist() == [20, 40]


@pytest.mark.parametrize(("delimiter", "title"), [(",", ""), ("\t", ""), (";", "Export\n")])
def test_rows_over_the_csv_modules_field_limit_are_read(tmp_path, delimiter, title):
    names = [f"gene{index}_{'x' * 1400}" for index in range(100)]
    frame = pd.DataFrame(np.arange(200).reshape(2, 100), columns=names).assign(ill=[0, 1])
    path = tmp_path / "a.csv"
    path.write_text(title + frame.to_csv(index=False, sep=delimiter))
    assert read_records(path).features[names[-1]].tolist() == [99, 199]
