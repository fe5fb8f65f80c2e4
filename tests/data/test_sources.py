"""The same table is encoded identically from every file format."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest

import fedmia
from fedmia.core.errors import InputError
from fedmia.data import raw_table, table
from fedmia.data.records import load_records
from fedmia.data.settings import DataSettings
from tests.support import run_study

FRAME = pd.DataFrame(
    {
        "age": [20, 40, None, 60],
        "dose": [1.234, 0.5, 2.125, 1.5],
        "seen": pd.to_datetime(["2020-01-02", "2020-01-12", "2020-02-21", None]),
        "ward": ["east", " West", None, "west"],
        "site": ["a", "a", "b", "b"],
        "ill": [1, 0, 0, 1],
    }
)
EXPECTED = [
    [0, 0.734 / 1.625, 0, 1, 0, 0],
    [0.5, 0, 0.2, 0, 1, 0],
    [0.5, 1, 1, 0, 0, 1],
    [1, 1 / 1.625, 0.4, 0, 1, 0],
]


def read_table(group="site", **settings):
    records = load_records(DataSettings(**{"label": "ill", **settings}), group_column=group)
    return records, table.encode_table(records)


def assert_expected_table(**settings):
    records, encoded_table = read_table(**settings)
    np.testing.assert_allclose(encoded_table.features, EXPECTED, atol=1e-6)
    assert (encoded_table.labels.tolist(), records.grouping.codes.tolist()) == (
        [1, 0, 0, 1],
        [0, 0, 1, 1],
    )
    return encoded_table


def write_workbook(path, frame=FRAME):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"About": ["Exported on Monday"]}).to_excel(writer, sheet_name="Notes")
        frame.to_excel(writer, sheet_name="Patients", index=False, startrow=2, startcol=1)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda path: FRAME.to_csv(path, index=False)),
        ("a.tsv", lambda path: FRAME.to_csv(path, index=False, sep="\t", date_format="%m/%d/%Y")),
        (
            "a.csv",
            lambda path: FRAME.to_csv(
                path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"
            ),
        ),
        ("a.csv", lambda path: FRAME.to_csv(path, index=False, date_format="%b %d, %Y")),
        ("a.csv", lambda path: FRAME.to_csv(path, index=False, date_format="%d-%B-%Y")),
        ("a.xlsx", write_workbook),
        (
            "a.xlsx",
            lambda path: write_workbook(path, FRAME.astype({"age": object}).fillna({"age": "?"})),
        ),
        (
            "a.parquet",
            lambda path: FRAME.set_axis([7, 3, 9, 4]).astype({"ward": "category"}).to_parquet(path),
        ),
    ],
)
def test_all_file_formats_give_the_same_table(tmp_path, name, write):
    write(tmp_path / name)
    encoded_table = assert_expected_table(
        path=tmp_path / name, dates="month_first" if "tsv" in name else None
    )
    assert encoded_table.row_numbers[0] == {"xlsx": 4, "parquet": 0}.get(name[2:], 2)


def test_declared_encoding_is_used(tmp_path):
    FRAME.to_csv(tmp_path / "a.txt", index=False, sep="\t", encoding="utf-16")
    with pytest.raises(InputError, match=r"data\.encoding"):
        read_table(path=tmp_path / "a.txt")
    assert_expected_table(path=tmp_path / "a.txt", encoding="utf-16")


def test_frame_is_snapshotted_and_its_values_are_not_written(scenario_dict, hospitals, tmp_path):
    assert_expected_table(frame=FRAME)
    frame = pd.read_csv(hospitals)
    scenario = fedmia.Scenario(**{**scenario_dict, "data": {"frame": frame, "label": "diagnosis"}})
    frame.loc[:, "marker"] = 0
    results = fedmia.run(scenario.replace({"seed": 0}), tmp_path / "out", workers=1)
    pd.testing.assert_frame_equal(results.summary, run_study(scenario_dict).summary)
    assert "day care" not in json.dumps(results.run)


def test_site_files_may_differ_in_format(tmp_path):
    first = FRAME[:2].drop(columns="site")
    second = FRAME[2:].drop(columns="site")
    first.to_csv(tmp_path / "north.csv", index=False)
    second = second.iloc[:, ::-1].rename(columns=str.upper).assign(remark="none")
    second.to_csv(tmp_path / "south.csv", index=False, sep=";", decimal=",", date_format="%d/%m/%Y")
    with pytest.raises(
        InputError, match=r"only one of north\.csv and south\.csv has the column 'remark'"
    ):
        read_table("file", path=tmp_path / "*.csv")
    encoded_table = assert_expected_table(group="file", path=tmp_path / "*.csv", drop=["remark"])
    assert (encoded_table.files.names, encoded_table.row_numbers.tolist()) == (
        ("north", "south"),
        [2, 3, 2, 3],
    )
    with pytest.raises(InputError, match="no column 'remarc'"):
        read_table("file", path=tmp_path / "*.csv", drop=["remark", "remarc"])
    second.assign(DOSE="high").to_csv(tmp_path / "south.csv", index=False)
    with pytest.raises(InputError, match=r"numbers in north\.csv and text in south\.csv"):
        read_table("file", path=[tmp_path / "north.csv", tmp_path / "south.csv"], drop=["remark"])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            ["01/02/2020", "03/02/2020"],
            "row 2, column 'day': '01/02/2020' could be day or month first",
        ),
        (
            ["13/02/2020", "02/13/2020"],
            "row 3, column 'day': '02/13/2020' is not a date like others",
        ),
        (["2020-01-31", "2020-02-31"], "row 3, column 'day': '2020-02-31' is not a date"),
        (["13/02/50", "14/02/20"], "a date without its century"),
        (["13/02/1950", "1950-02-15T12:00:00Z"], [0, 2.5]),
        (["2/13/2020 1:00 AM", "2/13/2020 7:00 PM"], [0, 0.75]),
    ],
)
def test_dates_are_parsed_as_days_or_rejected(tmp_path, values, expected):
    pd.DataFrame({"day": values, "site": "a", "ill": [0, 1]}).to_csv(
        tmp_path / "a.csv", index=False
    )
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_table(path=tmp_path / "a.csv")
    else:
        days = read_table(path=tmp_path / "a.csv")[0].features["day"]
        assert days - days[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "values", "is_rejected"),
    [
        ("patient_id", lambda row: 37 * (row // 2), True),
        ("PatientID", lambda row: f"P{row // 3}", True),
        ("number", lambda row: 4_000_000 + 977 * row, True),
        ("lipid", lambda row: 37 * row, False),
        ("day", lambda row: datetime.date(2020, 1, 1) + datetime.timedelta(row), False),
    ],
)
def test_identifiers_are_rejected_unless_declared(name, values, is_rejected):
    frame = pd.DataFrame({name: map(values, range(120)), "site": "a", "ill": [0, 1] * 60})
    if is_rejected:
        with pytest.raises(InputError, match=f"column '{name}' .* data.subject"):
            read_table(frame=frame)
    declared = {"categorical" if name == "PatientID" else "numeric": [name] * is_rejected}
    assert len(read_table(frame=frame, **declared)[1]) == 120


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_images_keep_their_shape_and_share_one_scale(tmp_path, axes):
    images = np.random.default_rng(0).integers(10, 211, (4, 3, 6, 5), dtype=np.uint8)
    arrays = {"ill": FRAME[["ill"]], "site": FRAME["site"].to_numpy(str), "names": np.array(["x"])}
    np.savez(tmp_path / "a.npz", x=images.transpose(axes), **arrays)
    _, encoded_table = read_table(path=tmp_path / "a.npz", drop=["names"])
    assert encoded_table.image_shape == (3, 6, 5)
    np.testing.assert_allclose(
        encoded_table.features.reshape(images.shape),
        (images - images.min()) / np.ptp(images),
        atol=1e-6,
    )
    with pytest.raises(InputError, match=r"one entry per row.* names \(1,\)"):
        read_table(path=tmp_path / "a.npz")


def test_matrix_is_split_into_columns(tmp_path):
    np.savez(tmp_path / "a.npz", x=10 * np.array(EXPECTED), ill=FRAME["ill"], site=[5, 5, 7, 7])
    assert_expected_table(path=tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.npz"])
def test_corrupt_or_oversized_file_is_rejected(tmp_path, name, monkeypatch):
    path = tmp_path / name
    path.write_text("age,ill\n1,2\n")
    with pytest.raises(InputError, match=f"{name}: not a"):
        read_table(path=path)
    writers = {
        "a.xlsx": write_workbook,
        "a.parquet": FRAME.to_parquet,
        "a.npz": lambda path: np.savez(path, x=EXPECTED),
    }
    writers[name](path)
    monkeypatch.setattr(raw_table, "MAX_VALUE_COUNT", 9)
    with pytest.raises(InputError, match="cells are over the limit of 9"):
        read_table(path=path)


def test_feature_limit_error_lists_the_widest_columns(monkeypatch):
    monkeypatch.setattr(table, "MAX_FEATURES", 5)
    with pytest.raises(InputError, match="widest columns are ward"):
        read_table(frame=FRAME)


@pytest.mark.parametrize("marker", ["-999", "-99.9"])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda frame, path: frame.to_csv(path, index=False)),
        ("a.csv", lambda frame, path: frame.to_csv(path, index=False, float_format="%.3f")),
        ("a.csv", lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",")),
        ("a.xlsx", lambda frame, path: frame.to_excel(path, index=False)),
        ("a.parquet", lambda frame, path: frame.astype({"age": "float32"}).to_parquet(path)),
    ],
)
def test_declared_marker_matches_any_format_and_extends_the_defaults(tmp_path, marker, name, write):
    write(FRAME.fillna({"age": float(marker), "ward": "NA"}), tmp_path / name)
    assert_expected_table(path=tmp_path / name, missing=[marker])


def test_a_workbooks_numbers_stay_numbers_under_a_decimal_comma(tmp_path):
    frame = FRAME.assign(age=[20.5, 40.5, "NA", 60.5], dose=[1.234, "0,5", 2.125, 1.5])
    write_workbook(tmp_path / "a.xlsx", frame)
    assert_expected_table(path=tmp_path / "a.xlsx", decimal=",")


def test_swiss_thousands_are_read():
    assert_expected_table(frame=FRAME.assign(age=["1’000", "2’000", None, "3’000"]))


def test_parquet_index_can_define_groups_and_is_not_a_feature(tmp_path):
    FRAME.assign(case=[5, 8, 1, 2]).set_index(["case", "site"]).to_parquet(tmp_path / "a.parquet")
    assert_expected_table(path=tmp_path / "a.parquet")


@pytest.mark.parametrize(
    "ward", [pd.Categorical([3, 402, None, 402]), pd.cut([1, 7, np.nan, 8], [0, 5, 10])]
)
def test_categorical_dtype_is_preserved(tmp_path, ward):
    frame = FRAME.assign(ward=ward, codes=[[1], [], [2, 3], None])
    assert_expected_table(frame=frame, drop=["codes"])
    if not ward.ordered:  # pandas cannot write a cut to Parquet.
        frame.to_parquet(tmp_path / "a.parquet")
        assert_expected_table(path=tmp_path / "a.parquet", drop=["codes"])


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "PatNr", "PATIENTID", "USUBJID", "patient_no"])
def test_non_consecutive_repeated_identifier_is_detected_by_name(name):
    frame = pd.DataFrame({name: 37 * (np.arange(120) // 2), "site": "a", "ill": [0, 1] * 60})
    with pytest.raises(InputError, match="looks like an identifier"):
        read_table(frame=frame)


def test_arrays_are_dropped_by_name_as_columns_are(tmp_path):
    arrays = {"x": EXPECTED, "ill": FRAME["ill"], "site": [5, 5, 7, 7]}
    path = tmp_path / "a.npz"
    np.savez(path, leak=np.arange(4) * 1j, **arrays)
    assert_expected_table(path=path, drop=["Leak"])
    with pytest.raises(InputError, match="no column 'leek'"):
        read_table(path=path, drop=["leak", "leek"])
    with pytest.raises(InputError, match="'leak' has dtype complex128"):
        read_table(path=path)
    np.savez(path, month=np.arange("2020-01", "2020-05", dtype="datetime64[M]"), **arrays)
    assert np.diff(read_table(path=path)[0].features["month"]).tolist() == [31, 29, 31]


def test_dates_and_serial_numbers_across_sites_are_rejected(tmp_path):
    FRAME.to_csv(tmp_path / "north.csv", index=False)
    FRAME.assign(seen=[43832, 43842, 43882, None]).to_csv(tmp_path / "south.csv", index=False)
    with pytest.raises(InputError, match=r"dates in north\.csv and numbers in south\.csv"):
        read_table(path=tmp_path / "*.csv")


def test_swept_frames_are_not_written_and_numpy_values_stay_numeric(
    scenario_dict, hospitals, tmp_path
):
    frames = [pd.read_csv(hospitals).assign(marker=secret) for secret in (987.125, 987.25)]
    sweep = {"data.frame": frames, "federation.rounds": np.array([1])}
    defenses = [{"kind": "local_dp", "epsilon": np.logspace(0, 0, 1)}]
    results = run_study(scenario_dict, tmp_path / "out", sweep=sweep, defenses=defenses, trials=1)
    assert set(results.summary["federation.rounds"]) == {1}
    output_paths = [path for path in (tmp_path / "out").iterdir() if path.is_file()]
    assert [path.name for path in output_paths if "987.125" in path.read_text()] == []
