import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from statsmodels.datasets import randhie

from fedmia.core.errors import InputError
from fedmia.data import table
from fedmia.data.readers import csv_file
from fedmia.data.records import load_records
from fedmia.data.settings import DataSettings
from fedmia.data.table import encode_table
from fedmia.game.population import build_population
from fedmia.game.settings import SubpopulationSettings

CLEAN_CSV = """age,dose,ward,site,ill
20,0.5,east,A,yes
40,,west,A,no
,2.5,,B,no
60,1200.5,east,B,yes
"""


def read_population(tmp_path, text, column="site", **settings):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    data = DataSettings(path=path, **{"label": "ill", **settings})
    return build_population(data, SubpopulationSettings(kind="column", column=column), 0)


def test_numbers_categories_and_missing_values_are_encoded(tmp_path):
    population = read_population(tmp_path, CLEAN_CSV)
    encoded_table = population.table
    assert encoded_table.feature_names == (
        "age",
        "dose",
        "ward=east",
        "ward=west",
        "ward=(missing)",
    )
    expected = [[0, 0, 1, 0, 0], [0.5, 400.6667 / 1200, 0, 1, 0], [0.5, 2 / 1200, 0, 0, 1]]
    np.testing.assert_allclose(encoded_table.features, [*expected, [1, 1, 1, 0, 0]], atol=1e-6)
    assert (encoded_table.classes, encoded_table.labels.tolist()) == (("no", "yes"), [1, 0, 0, 1])
    assert (population.groups.tolist(), encoded_table.row_numbers.tolist()) == (
        [0, 0, 1, 1],
        [2, 3, 4, 5],
    )


def test_missing_values_are_imputed_within_groups(tmp_path):
    text = CLEAN_CSV.replace("5,east,B", "5,west,B") + "30,1,east,A,no\n30,1,east,A,no\n,,,C,no\n"
    features = read_population(tmp_path, text, impute="group").table.features
    assert features[2].tolist() == pytest.approx([1, 2 / 1200, 0, 1])
    # Site C has no observed value, so the whole table is used.
    assert features[6].tolist() == pytest.approx([0.4, 240.6 / 1200, 1, 0])


@pytest.mark.parametrize("impute", ["table", "group"])
def test_empty_column_is_excluded_with_a_note(tmp_path, impute):
    encoded_table = read_population(
        tmp_path, "x,blank,site,ill\n1,,A,no\n2,?,B,yes\n", impute=impute
    ).table
    assert encoded_table.feature_names == ("x",)
    assert encoded_table.notes == ("Column 'blank' is empty and is excluded.",)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN_CSV,
        CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN_CSV.replace("1200.5", '"1,200.5"'),
        CLEAN_CSV.replace("1200.5", "+1 200.5").replace(",0.5", ",.5").replace("40", "4.E+1"),
        CLEAN_CSV.replace(",", " , "),
        CLEAN_CSV.replace(",,", ",?,").replace("\n,", "\nNA,"),
        CLEAN_CSV.replace("\n", ",,\n"),
        CLEAN_CSV.replace("\n40", "\n\n,,,,\n  \n40") + "\n\n",
        CLEAN_CSV.replace("east,B,yes", "EAST,b,Yes").replace("site,ill", "Site,ILL"),
        CLEAN_CSV.replace("A,", "Ä,").replace("B,", "Ö,").replace("Ä,no", "A\u0308,no."),
        "Export of ward data\n\n" + CLEAN_CSV,
        CLEAN_CSV.replace("east", '"east\n1, a, b, c, d\nUK" '),
        CLEAN_CSV.replace("east", '"east,\nwing"').replace("west", '"west" '),
        '"Export\nof ward data",,,,\n,,,,\n' + CLEAN_CSV,
        CLEAN_CSV.replace("yes", "1").replace("A,no", "A,0.0").replace("no", "0"),
    ],
)
def test_format_variants_match_the_clean_file(tmp_path, text):
    clean = read_population(tmp_path, CLEAN_CSV)
    variant = read_population(tmp_path, text)
    np.testing.assert_array_equal(variant.table.features, clean.table.features)
    np.testing.assert_array_equal(variant.table.labels, clean.table.labels)
    np.testing.assert_array_equal(variant.groups, clean.groups)
    assert not variant.table.notes


def test_excluded_rows_are_reported_and_row_numbers_are_preserved(tmp_path):
    encoded_table = read_population(
        tmp_path, "Title\n\n" + CLEAN_CSV.replace("A,no", "NA,no\n \n")
    ).table
    assert encoded_table.row_numbers.tolist() == [4, 8, 9]
    assert encoded_table.notes == (
        "1 of the rows of table.csv are excluded for a missing value ('NA') in 'site': 5.",
    )


def test_default_missing_markers_can_be_overridden(tmp_path):
    assert read_population(
        tmp_path, CLEAN_CSV.replace("A,", "NA,"), not_missing=["NA"]
    ).group_names == ("B", "NA")


AMBIGUOUS_CSV = "dose;site;ill\n1,200;A;yes\n3,400;B;no\n5;B;no\n"


@pytest.mark.parametrize(("decimal", "expected"), [(",", [0, 22 / 38, 1]), (".", [0.352, 1, 0])])
def test_decimal_setting_resolves_an_ambiguous_column(tmp_path, decimal, expected):
    features = read_population(tmp_path, AMBIGUOUS_CSV, decimal=decimal).table.features
    assert features[:, 0] == pytest.approx(expected, abs=1e-3)


def make_csv(format_value):
    return "x,site,ill\n" + "".join(f"{format_value(index)},A,{index % 2}\n" for index in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AMBIGUOUS_CSV, "row 2, column 'dose': '1,200' could be thousands or decimals"),
        (CLEAN_CSV.replace("40", "4O"), "row 3, column 'age': '4O' is not a number"),
        (CLEAN_CSV.replace("2.5", "inf"), "row 4, column 'dose': 'inf'"),
        (CLEAN_CSV.replace("2.5", "1e999"), "row 4, column 'dose': '1e999' is too large"),
        (CLEAN_CSV.replace("40,,west", "40,west"), "row 3: 4 fields, but the header has 5"),
        (CLEAN_CSV.replace("dose", "Age"), "more than one column is named 'age'"),
        (CLEAN_CSV.replace("ill", "il"), "no column 'ill'; did you mean 'il'"),
        (CLEAN_CSV.replace("yes", "no"), "'ill' is 'no' in every row"),
        (CLEAN_CSV.replace("east", "öst").encode("cp1252"), "line 2: not UTF-8"),
        (CLEAN_CSV.splitlines()[0] + "\n", "no row has a value"),
        ("", "no header row"),
        (make_csv(lambda index: f"{index % 7}%"), "row 2, column 'x': '0%' looks like"),
        (make_csv(lambda index: f"{50 + index} kg"), "row 2, column 'x': '50 kg' looks like"),
        (
            make_csv(lambda index: f"0{1 + index % 9}-Apr-23"),
            "row 2, column 'x': '01-Apr-23' looks like",
        ),
        (
            make_csv(lambda index: f"March {2000 + index % 9}"),
            "row 2, column 'x': 'March 2000' looks like",
        ),
        (CLEAN_CSV.replace("A,no", 'A,"no'), "row 3: unclosed quote"),
        (CLEAN_CSV.replace("A,yes", 'A,"yes').replace("B,no", 'B,"no"'), "row 2: unclosed quote"),
        (CLEAN_CSV.replace("A,yes", 'A,"yes').replace("B,no", 'B,no"'), "row 2: unclosed quote"),
        ('x,site,ill\n1,A,no\n2,"A,no\n3,B",yes\n4,B,yes\n', "row 3: unclosed quote"),
        pytest.param(
            make_csv(str) + '1,A,"0\n' + "1,A,0\n" * 30_000, "row 62: unclosed quote", id="long"
        ),
        (make_csv(lambda index: f"patient {index}"), "column 'x' has 60 different values"),
        (make_csv(lambda index: 1000 + index), "column 'x' looks like a row number"),
    ],
)
def test_invalid_input_is_rejected_with_its_location(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_population(tmp_path, text)


def test_a_declared_category_may_mix_numbers_and_text(tmp_path):
    encoded_table = read_population(
        tmp_path, make_csv(lambda index: ["2", "10", "many"][index % 3]), categorical=["x"]
    ).table
    assert encoded_table.feature_names == ("x=2", "x=10", "x=many")


def test_unknown_columns_are_reported_in_one_error(tmp_path):
    with pytest.raises(InputError) as exception_info:
        read_population(tmp_path, CLEAN_CSV, column="sit", drop=["wart"])
    assert [error.split(":")[0] for error in exception_info.value.errors] == [
        "subpopulations.column",
        "data.drop",
    ]


@pytest.mark.parametrize(
    ("module", "limit"), [(csv_file, "MAX_FILE_BYTES"), (table, "MAX_ENCODED_VALUES")]
)
def test_size_limits_are_enforced(tmp_path, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 19)
    with pytest.raises(InputError, match="over the limit of 19"):
        read_population(tmp_path, CLEAN_CSV)


def test_rand_is_each_persons_first_year():
    source = pd.read_csv(f"{randhie.__path__[0]}/src/randhie.csv")
    expected = source.loc[source.groupby("zper")["year"].idxmin()].sort_index()
    records = load_records(DataSettings(name="rand"), group_column="site")
    assert (len(expected), len(records.grouping.names), len(records.features)) == (5912, 6, 17)
    np.testing.assert_array_equal(records.label.codes, expected["mdvis"] >= 2)
    for name, column in records.features.items():
        np.testing.assert_allclose(column, expected[name])
    assert "site" not in load_records(DataSettings(name="rand")).features


def test_digits_match_scikit_learn():
    table = encode_table(load_records(DataSettings(name="digits")))
    expected = load_digits()
    assert np.array_equal(table.labels, expected.target)
    np.testing.assert_allclose(table.features * 16, expected.data, atol=1e-5)


@pytest.mark.parametrize("pattern", ["{:02}Apr2023", "{:02}APR2023:00:00:00", "{}-Apr-2023"])
def test_sas_stata_and_excel_date_formats_are_parsed(tmp_path, pattern):
    encoded_table = read_population(
        tmp_path, make_csv(lambda index: pattern.format(1 + index % 11))
    ).table
    np.testing.assert_allclose(encoded_table.features[:, 0], np.arange(60) % 11 / 10, atol=1e-6)


@pytest.mark.parametrize(
    "names",
    [["TP53", "OCT4", "EGFR"], [f"{n}{s}" for n in range(1, 8) for s in "AB"], ["5 mg", "10 mg"]],
)
def test_codes_that_resemble_dates_or_measurements_stay_categories(tmp_path, names):
    encoded_table = read_population(
        tmp_path, make_csv(lambda index: names[index % len(names)])
    ).table
    assert len(encoded_table.feature_names) == len(names)
