"""The free-text column: reading it unchanged, hashing its words, and attacking their weights."""

import csv
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedmia
from fedmia.data.records import load_records
from fedmia.data.settings import DataSettings
from fedmia.data.table import encode_table, rescale_table
from fedmia.data.text import split_words
from tests.support import run_study

TEXTS = [
    '"Great", he said',
    'a 12" pizza, twice; fine',
    "First line, with, commas\nsecond line, with, more",
    "=1+1",
    "007",
    'it was "fine"',
    "naïve 患者 😀",
]


def load_file(path, **settings):
    return load_records(DataSettings(path=path, text="note", **settings))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
@pytest.mark.parametrize("has_label", [True, False])
def test_text_is_read_unchanged(tmp_path, suffix, has_label):
    frame = pd.DataFrame({"note": TEXTS})
    if has_label:
        frame["y"] = np.arange(len(TEXTS)) % 2
    path = tmp_path / f"notes.{suffix}"
    if suffix == "xlsx":
        frame.to_excel(path, index=False, engine_kwargs={"options": {"strings_to_formulas": False}})
    elif suffix == "parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False, sep="\t" if suffix == "tsv" else ",")
    settings = {"label": "y"} if has_label else {"task": "language_model"}
    assert load_file(path, **settings).texts == tuple(TEXTS)


@given(st.lists(st.text('ab", \n;', max_size=12), min_size=2, max_size=5))
def test_quoted_text_is_read_unchanged_or_rejected(tmp_path_factory, fragments):
    texts = [f"x{fragment}x" for fragment in fragments]
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("note", "y"), *((text, index % 2) for index, text in enumerate(texts))]
        )
    try:
        assert load_file(path, label="y").texts == tuple(texts)
    except fedmia.InputError as error:
        assert "unclosed quote" in str(error) and "\n" in "".join(texts)


@pytest.mark.parametrize("third_text", ['the "end" came', 'the end"', "no quote"])
def test_unclosed_quote_in_text_is_rejected(tmp_path, third_text):
    (tmp_path / "a.tsv").write_text(
        f'note\ty\n"It began\t0\nwent on\t1\n{third_text}\t0\nlast\t1\n'
    )
    with pytest.raises(fedmia.InputError, match="row 2"):
        load_file(tmp_path / "a.tsv", label="y")


def test_words_ignore_case_and_punctuation_in_any_script():
    assert split_words("Straße, STRASSE! cafe\u0301 患者 हिन्दी") == [
        *("strasse", "strasse", "café", "患", "者", "हिन्दी")
    ]


def test_words_stay_sparse_beside_scaled_columns():
    frame = pd.DataFrame({"age": [20, 30, 40], "note": ["b a a", None, "A"], "y": [0, 1, 0]})
    records = load_records(DataSettings(frame=frame, label="y", text="note", text_features=64))
    features = rescale_table(encode_table(records), "standard").features
    assert features[:, 0] == pytest.approx(np.sqrt(1.5) * np.array([-1, 0, 1]), abs=1e-6)
    assert (features[:, 1:] @ features[:, 1:].T).tolist() == [[2, 0, 1], [0, 0, 0], [1, 0, 1]]


def test_row_without_its_only_feature_is_excluded():
    frame = pd.DataFrame({"note": ["a", "", "b"], "y": [0, 1, 1]})
    records = load_records(DataSettings(frame=frame, label="y", text="note"))
    assert (records.texts, records.label.codes.tolist()) == (("a", "b"), [0, 1])
    assert "excluded" in records.notes[0]


def test_sampled_rows_keep_their_text_label_and_group():
    frame = pd.DataFrame({"note": [f"row {index}" for index in range(90)], "y": np.arange(90.0)})
    frame["site"] = np.where(frame["y"] < 10, "small", "large")
    settings = DataSettings(frame=frame, label="y", text="note", task="regression", max_rows=45)
    records = load_records(settings, group_column="site", min_group_rows=11)
    assert 35 <= len(records.texts) <= 45 and records.targets.min() >= 10
    assert records.texts == tuple(f"row {value:.0f}" for value in records.targets)


def test_sentences_are_read_from_the_publishers_archive(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMIA_DATA", str(tmp_path))
    (tmp_path / "sentences").mkdir()
    with zipfile.ZipFile(tmp_path / "sentences/sentences.zip", "w") as archive:
        for stem in ("amazon_cells", "imdb", "yelp"):
            content = '"Bad\x85 film.  \t0\nGood.\t1\n'
            archive.writestr(f"sentiment labelled sentences/{stem}_labelled.txt", content)
    records = load_records(DataSettings(name="sentences"), group_column="source")
    assert records.texts == ('"Bad film.', "Good.") * 3
    assert records.grouping.names == ("amazon", "imdb", "yelp")


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_gradient_support_finds_every_member_unless_there_is_noise(optimizer):
    frame = pd.DataFrame({"note": [f"shared u{index} v{index}" for index in range(60)]})
    summary = run_study(
        # Adam's first step is ±rate, so with few units two clients' noise could cancel exactly.
        {"trials": 2, "combine": False, "model": {"hidden": [32]}},
        data={"frame": frame.assign(y=np.arange(60) % 2), "label": "y", "text": "note"},
        subpopulations={"kind": "random", "groups": 1},
        federation={"clients": 3, "rounds": 2, "local_steps": 1},
        training={"optimizer": optimizer},
        attacks=[
            {"kind": "gradient_support", "observer": name} for name in ("server", "participant")
        ],
        defenses=["none", {"kind": "local_dp", "noise_multiplier": 0.5}],
    ).summary
    assert summary["auc"].tolist() == pytest.approx([1, 1, 0.5, 0.5])
