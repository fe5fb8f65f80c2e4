"""Tables whose literal reading would give a plausible but wrong result."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

import fedmia
from fedmia.core.errors import InputError
from fedmia.data.records import load_records
from fedmia.data.settings import DataSettings
from fedmia.game.population import build_population, find_names
from fedmia.game.settings import SubpopulationSettings

ROW_COUNT = 240
ROW_INDICES = np.arange(ROW_COUNT)
AGES = 20.0 + ROW_INDICES * 7 % 71


def make_frame(**columns):
    """Return a clean table with `columns` added, each repeated to `ROW_COUNT` rows."""
    defaults = {
        "dose": np.random.default_rng(0).random(ROW_COUNT),
        "site": np.where(ROW_INDICES < ROW_COUNT / 2, "north", "south"),
        "ill": ROW_INDICES % 2,
    }
    resized = {name: np.resize(values, ROW_COUNT) for name, values in columns.items()}
    return pd.DataFrame(defaults | resized)


def read_records(frame=None, **settings):
    return load_records(DataSettings(frame=frame, label="ill", **settings), group_column="site")


def read_population(frame=None, **settings):
    data = DataSettings(frame=frame, label="ill", **settings)
    return build_population(data, SubpopulationSettings(kind="column", column="site"), 0)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", [f"P{row // 4:04}" for row in ROW_INDICES]),
        ("MRN", 37 * (ROW_INDICES // 4)),
        ("subject#", ROW_INDICES // 20),
        ("icustay_id", ROW_INDICES // 4),
        ("pseudonym", [f"{7919 * (row // 4):032x}" for row in ROW_INDICES]),
        ("patient_num", ROW_INDICES // 4),
        ("patient_no_hashed", ROW_INDICES // 4),
        ("patient_code", ROW_INDICES // 30),
        ("subject_id", ROW_INDICES // 80),
        ("zper", 125_000 + ROW_INDICES // 4),
        ("PatientID", np.maximum(ROW_INDICES, 1)),
    ],
)
def test_a_dropped_repeating_identifier_must_be_the_subject(name, values):
    frame = make_frame(**{name: values})
    with pytest.raises(InputError, match=f'set data.subject = "{name}"'):
        read_population(frame, drop=[name])
    assert read_population(frame, subject=name).subjects.max() + 1 == len(set(values))
    population = read_population(frame, drop=[name], independent_rows=True)
    assert population.subjects is None
    assert "data.independent_rows" in population.table.notes[0]


def test_repeated_identifier_is_detected_in_index_array_or_with_another_subject(tmp_path):
    frame = make_frame(patient_id=ROW_INDICES // 4)
    np.savez(tmp_path / "a.npz", **{name: frame[name].tolist() for name in frame})
    for settings in (
        {"frame": frame.set_index("patient_id")},
        {"path": tmp_path / "a.npz", "drop": ["patient_id"]},
        {"frame": frame, "categorical": ["patient_id"]},
        {"frame": frame.assign(visit=ROW_INDICES // 2), "subject": "visit", "drop": ["patient_id"]},
    ):
        with pytest.raises(InputError, match="60 values in 240 rows"):
            read_population(**settings)
    assert read_population(frame.set_index("patient_id"), subject="patient_id").subjects.max() == 59


def test_identifiers_that_repeat_only_across_sites_need_their_scope():
    frame = make_frame(patient_no=ROW_INDICES % 120)
    with pytest.raises(InputError, match='subjects_within = "site"'):
        read_population(frame, drop=["patient_no"])
    assert read_population(frame, drop=["patient_no"], subjects_within="site").subjects is None


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", ROW_INDICES),
        ("patient_id", np.where(ROW_INDICES < 9, "?", ROW_INDICES.astype(str))),
        ("doctor_id", ROW_INDICES % 40),
        ("patient_age", AGES),
        ("id", ROW_INDICES % 120),
        ("PID", ROW_INDICES % 7),
    ],
)
def test_other_repeating_columns_are_not_subjects(name, values):
    assert read_population(make_frame(**{name: values}), drop=[name]).table.notes == ()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_num_visits", ROW_INDICES % 8),
        ("customer_num_orders", ROW_INDICES % 12),
        ("pt_num_nodes", ROW_INDICES % 6),
        ("PatientNoShow", ROW_INDICES % 5),
        ("patient_code_status", np.tile(["full", "limited", "comfort"], 80)),
        ("patient_code", ["A", "B", "C", "D"]),
        ("salary", 1000 * (20 + ROW_INDICES // 4)),
    ],
)
def test_ordinary_features_are_not_person_identifiers(name, values):
    records = read_records(make_frame(**{name: values}))
    assert name in records.features
    assert records.repeated_identifier is None


@pytest.mark.parametrize(
    ("name", "values", "key"),
    [
        ("occupation_id", ROW_INDICES % 40, "categorical"),
        ("occupation_id", ROW_INDICES % 40, "exact_match"),
        ("income", 20_001 + 137 * (ROW_INDICES // 4), "numeric"),
    ],
)
def test_declared_type_overrides_a_generic_identifier(name, values, key):
    frame = make_frame(**{name: values})
    assert read_records(frame, drop=[name]).repeated_identifier.name == name
    assert read_records(frame, **{key: [name.upper()]}).repeated_identifier is None
    # A dropped column has no type.
    assert read_records(frame, drop=[name], **{key: [name]}).repeated_identifier.name == name


@pytest.mark.parametrize(
    ("name", "distinct_count", "is_identifier"),
    [("occupation_id", 40, False), ("stay_id", 100, True), ("id", 40, True), ("patient", 40, True)],
)
def test_generic_identifier_requires_plausible_rows_per_value(name, distinct_count, is_identifier):
    frame = pd.concat([make_frame()] * 30).assign(**{name: np.arange(7200) % distinct_count})
    assert (read_records(frame, drop=[name]).repeated_identifier is not None) == is_identifier


def test_duplicates_are_reported_with_their_share_and_effect(tmp_path):
    frame = make_frame(weight=AGES, height=AGES[::-1])
    frame.loc[::5, "weight"] = np.nan
    [note] = read_population(pd.concat([frame] * 3)).table.notes
    assert re.match(r"480 of 720 rows \(67%\).* lowers the measured advantage.* understates", note)
    copied_site = pd.concat([frame, frame[:60].assign(site="west")]).assign(row=range(300))
    assert "60 of 300 rows" in read_population(copied_site, drop=["row"]).table.notes[0]
    images = np.tile(np.random.default_rng(0).random((120, 3, 3)), (2, 1, 1))
    np.savez(tmp_path / "a.npz", x=images, ill=frame["ill"], site=frame["site"].tolist())
    assert "120 of 240 rows" in read_population(path=tmp_path / "a.npz").table.notes[0]
    visits = pd.concat([frame.assign(person=ROW_INDICES)] * 2)
    assert read_population(visits, subject="person").table.notes == ()


def test_chance_duplicates_are_not_reported_as_an_understated_risk():
    [note] = read_population(make_frame(dose=[1, 2, 3])).table.notes
    assert "234 of 240 rows" in note
    assert ("by chance" in note, "understates" in note) == (True, False)


@pytest.mark.parametrize(
    ("values", "sentinels"),
    [
        (AGES, [-9999] * 13),
        (AGES, [9999]),
        (AGES, [-1] * 5),
        (AGES, [-9999, 997, 998, 999]),
        (AGES * 3000, [-99]),
        (AGES / 3 + 15, [99.9] * 4),
        (AGES - 50, [1e30]),
        (ROW_INDICES % 5 + 1.0, [9] * 6),
        (ROW_INDICES % 24.0, [99] * 6),
    ],
)
def test_sentinel_is_rejected_unless_declared(values, sentinels):
    column = np.concatenate([sentinels, values[len(sentinels) :]])
    frame = make_frame(x=column)
    frame["other"] = [sentinels[0], *(2 * sentinels[0] * np.cos(ROW_INDICES[1:]))]
    markers = [f"{value:g}" for value in sorted(set(sentinels))]
    with pytest.raises(InputError, match=re.escape(f"column 'x' has {', '.join(markers)}, far")):
        read_records(frame)
    features = read_records(frame, missing_by_column={"X": markers}).features
    assert np.flatnonzero(np.isnan(features["x"])).tolist() == list(range(len(sentinels)))
    assert features["other"][0] == sentinels[0]
    np.testing.assert_array_equal(read_records(frame, not_missing=markers).features["x"], column)


@pytest.mark.parametrize(
    "values",
    [
        np.append(AGES[1:], 99),
        [-1, 1],
        [-1, 0, 1, 2, 3, 4, 5],
        np.arange(-9, 10),
        np.arange(10),
        [0] * 230 + [114, 594, 2174, 7688, 15024, 41310] + [99999] * 4,
    ],
)
def test_ordinary_extremes_are_not_sentinels(values):
    assert read_records(make_frame(x=values)).sentinels == {}


def test_sentinels_are_found_in_labels_dates_and_one_sites_file(tmp_path):
    with pytest.raises(InputError, match="column 'ill' has -999"):
        read_records(make_frame(ill=[0, 1] * 20 + [-999]))
    assert len(read_records(make_frame(ill=[250, 401, 428, 996])).label.names) == 4
    dates = np.array(["2020-01-01", "2020-01-05", "9999-12-31"], dtype="datetime64[s]")
    for frame in (make_frame(seen=dates), make_frame(seen=dates.astype(str))):
        with pytest.raises(InputError, match="column 'seen' has 9999-12-31"):
            read_records(frame)
        days = read_records(frame, missing_by_column={"seen": ["9999-12-31"]}).features["seen"]
        np.testing.assert_array_equal(days[:3], [18262, 18266, np.nan])
    make_frame(age=AGES).to_csv(tmp_path / "a.csv", index=False)
    make_frame(age=-9999).to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(InputError, match="column 'age' has -9999"):
        read_records(path=tmp_path / "*.csv")


def test_isolated_zeros_and_outliers_produce_a_note():
    [note] = read_records(make_frame(glucose=np.append(AGES[9:] + 80, [0] * 9))).notes
    assert "'glucose' is 0 in 9 rows" in note
    [note] = read_records(make_frame(weight=np.append(AGES[1:], 74_000))).notes
    assert "Outliers in column 'weight'" in note


def test_column_markers_survive_a_scenario_round_trip(scenario_dict):
    scenario = fedmia.Scenario.from_dict(scenario_dict).replace(
        {"data.missing_by_column.age": [999]}
    )
    assert scenario.replace({"seed": 1}).data.missing_by_column == {"age": ("999",)}


@pytest.mark.parametrize(
    "codes",
    [["042", "42", "250", "250.0", "250.00", "V10"], ["E11", "1", "1.0"], ["AA", "Aa", "aa"]],
)
def test_distinct_codes_stay_distinct(codes):
    records = read_records(make_frame(ill=codes))
    assert sorted(records.label.names) == sorted(codes)
    indices = find_names(codes, records.label.names, "key")
    assert [records.label.names[index] for index in indices] == codes
    assert "distinct values" in records.notes[0]


@pytest.mark.parametrize("codes", [["042", "42", "7"], ["250", "250.00", "401"]])
def test_ambiguous_codes_need_a_setting(codes):
    frame = make_frame(ill=codes)
    with pytest.raises(InputError, match=f"'{codes[0]}' and '{codes[1]}'.*data.exact_match"):
        read_records(frame)
    assert len(read_records(frame, exact_match=["ill"]).label.names) == 3
    assert len(read_records(frame, normalized_match=["ill"]).label.names) == 2


def test_letter_case_in_identifiers():
    def count_subjects(identifiers, **settings):
        records = read_records(make_frame(person=identifiers), subject="person", **settings)
        return records.subjects.max() + 1

    assert count_subjects(["a0Ba0", "a0BA0", "a0Bb0", "a0BB0"]) == 4
    assert count_subjects(["Ann Lee", "ANN LEE", "Bo Li"]) == 2
    assert count_subjects(["123", "123.0", "124"]) == 2
    with pytest.raises(InputError, match="'P01' and 'p01'"):
        count_subjects(["P01", "p01", "P02"])
    assert count_subjects(["P01", "p01", "P02"], normalized_match=["person"]) == 2


def test_number_formats_may_differ_between_files(tmp_path):
    make_frame(ill=["1", "250"]).to_csv(tmp_path / "a.csv", index=False)
    make_frame(ill=["1.0", "250.0"]).to_csv(tmp_path / "b.csv", index=False)
    records = read_records(path=tmp_path / "*.csv")
    assert (records.label.names, records.notes) == (("1", "250"), ())
    make_frame(ill=["001", "250"]).to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(InputError, match="'1' and '001'"):
        read_records(path=tmp_path / "*.csv")


@pytest.mark.parametrize(("name", "codes"), [("x", ["042", "42"]), ("zip", ["02139", "94110"])])
def test_codes_in_a_feature_are_not_read_as_measurements(name, codes):
    frame = make_frame(**{name: codes}, hour=["08", "11"])
    with pytest.raises(InputError, match=f"column '{name}': '{codes[0]}' has a leading zero"):
        read_records(frame)
    features = read_records(frame, exact_match=[name]).features
    assert (list(features[name].names), features["hour"][0]) == (codes, 8)
    assert read_records(frame, numeric=[name]).features[name][0] == int(codes[0])


@pytest.mark.parametrize("name", ["first_name", "PatientLastName", "Prénom", "e-mail"])
def test_personal_names_are_identifiers(name):
    frame = make_frame(**{name: [f"Name{letter}" for letter in "abcdefghijklmnop"]})
    with pytest.raises(InputError, match=f"column '{name}' looks like a personal name"):
        read_records(frame)
    assert len(read_records(frame, categorical=[name]).features[name].names) == 16
    assert read_records(frame.rename(columns={name: "drug_name"})).rejected_columns == {}


@pytest.mark.parametrize(
    "values",
    [
        AGES / 10,
        AGES,
        [f"{age:.0f},5" for age in AGES],
        [f"{age:.0f} kg" for age in AGES],
        np.append(ROW_INDICES[5:] % 20 + 1, [21, 22, 23, 24, 25]),
    ],
)
def test_continuous_label_is_rejected_unless_declared(values):
    frame = make_frame(ill=values)
    with pytest.raises(InputError, match="like a continuous measurement"):
        read_records(frame)
    assert len(read_records(frame, task="classification").label.names) == len(set(values))


def test_integer_regression_target_is_rejected_and_class_indices_are_accepted():
    frame = load_diabetes(as_frame=True).frame.rename(columns={"target": "ill"}).assign(site="a")
    with pytest.raises(InputError, match=r"214 different numbers in 442 rows.*data\.task"):
        read_records(frame)
    for classes in (range(1, 31), [0, 0.5, 1, 2, 3]):
        assert len(read_records(make_frame(ill=classes)).label.names) == len(classes)
