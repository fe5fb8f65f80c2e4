"""The built-in data sets, their downloads, and the paper's experiments on them."""

import gzip
import hashlib
import io
import os
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import fedmia
from fedmia.cli import app
from fedmia.data.datasets import DATASETS
from fedmia.data.datasets.base import DataFile
from fedmia.data.records import load_records
from fedmia.data.settings import DataSettings
from fedmia.planning.plan import plan_study

requires_data = pytest.mark.skipif(
    not os.environ.get("FEDMIA_DATA"), reason="FEDMIA_DATA is not set"
)
SCENARIO_DIRECTORY = Path(__file__).parents[2] / "scenarios"


def load_population(name, **sections):
    scenario = fedmia.Scenario(data={"name": name}, trials=1, **sections)
    return plan_study(scenario, 1)[0].game.population


@requires_data
@pytest.mark.parametrize(
    ("name", "shape", "class_count", "group_sizes"),
    [
        ("heart", (920, 25), 2, [303, 294, 123, 200]),
        ("students", (649, 54), 2, [423, 226]),
        ("adult", (45222, 104), 2, None),
        ("compas", (6172, 16), 2, None),
        ("location30", (5010, 446), 30, None),
        ("mnist", (10000, 784), 10, None),
        ("fashion-mnist", (10000, 784), 10, None),
    ],
)
def test_dataset_has_its_published_size(name, shape, class_count, group_sizes):
    population = load_population(name, subpopulations={} if group_sizes else {"kind": "random"})
    assert (population.table.features.shape, len(population.table.classes)) == (shape, class_count)
    assert group_sizes in (None, population.group_sizes.tolist())
    assert not {"is_recid", "G1", "G2", "G3", "num"} & set(population.table.feature_names)


@requires_data
def test_stroke_trial_has_only_baseline_variables():
    baseline_columns = pd.read_csv(DATASETS["ist"].files[0].find_path(), nrows=0).columns[1:27]
    hospitals = load_population("ist", subpopulations={"column": "hospital"})
    countries = load_population("ist", subpopulations={"column": "country"})
    assert (len(hospitals.group_names), "UK" in countries.group_names) == (49, True)
    assert {name.partition("=")[0] for name in countries.table.feature_names} < set(
        baseline_columns
    )


@requires_data
def test_census_uses_adult_category_names():
    population = load_population("census")
    is_adult = population.groups == population.group_names.index("adult")
    is_census_only = ~population.table.features[is_adult].any(axis=0)
    assert {
        name.partition("=")[2] for name in np.array(population.table.feature_names)[is_census_only]
    } <= {*("Never worked", "Not in universe", "Children", "(missing)", "Holand-Netherlands")}


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMIA_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(
        "fedmia.data.datasets.base.user_cache_path", lambda name: tmp_path / "cache"
    )
    return tmp_path / "data"


def test_zero_cholesterol_is_missing_except_in_the_papers_scenario(data_directory):
    (data_directory / "heart").mkdir(parents=True)
    for file in DATASETS["heart"].files:
        rows = "63,1,1,145,0,1,2,150,0,0,3,0,6,0\n67,1,4,0,286,0,2,108,1,1.5,2,3,3,2\n"
        (data_directory / file.name).write_text(rows)
    features = load_records(DataSettings(name="heart")).features
    np.testing.assert_array_equal(features["chol"], [np.nan, 286] * 4)
    np.testing.assert_array_equal(features["trestbps"], [145, np.nan] * 4)
    assert features["oldpeak"].tolist() == [0, 1.5] * 4
    features = load_records(fedmia.Scenario.from_file("paper/heart").data).features
    assert (features["chol"].tolist(), features["trestbps"].tolist()) == (
        [0, 286] * 4,
        [145, 0] * 4,
    )


def test_texas_reads_a_synthetic_file(data_directory):
    rng = np.random.default_rng(0)
    codes = np.repeat([f"{code:04}" for code in range(101)] + ["", "7"], [9] * 99 + [2, 1, 50, 8])
    stays = {
        "THCIC_ID": rng.choice(["000100", "000200"], len(codes)),
        "PROVIDER_NAME": 'St "Elsewhere',
        "PUBLIC_HEALTH_REGION": rng.choice(["03", "06", "11"], len(codes)),
        "SEX_CODE": rng.choice(["F", "M", ""], len(codes)),
        "PAT_AGE": rng.choice(["04", "21", "*"], len(codes)),
        "LENGTH_OF_STAY": rng.choice(["0003", "0011", "*"], len(codes)),
        "TOTAL_CHARGES": rng.random(len(codes)).round(2) * 9000,
        "PRINC_SURG_PROC_CODE": codes,
        "PRINC_ICD9_CODE": codes,
    }
    (data_directory / "texas").mkdir(parents=True)
    path = data_directory / DATASETS["texas"].files[0].name
    pd.DataFrame(stays).to_csv(path, sep="\t", index=False, quoting=3)
    scenario = fedmia.Scenario.from_file("paper/texas", {"game.members": 50, "defenses": ["none"]})
    population = plan_study(scenario, 1)[0].game.population
    assert (len(population.table), len(population.table.classes)) == (99 * 9 + 8, 100)
    assert population.group_names == ("selected", "rest")
    features = {name.partition("=")[0] for name in population.table.feature_names}
    assert features == {"SEX_CODE", "PAT_AGE", "LENGTH_OF_STAY", "TOTAL_CHARGES"}
    assert len(load_population("texas", subpopulations={"column": "THCIC_ID"}).group_names) == 2


def test_missing_or_corrupt_file_is_reported_with_instructions(data_directory):
    with pytest.raises(
        fedmia.InputError, match=r"data fetch location30.*\$FEDMIA_DATA/location30/"
    ):
        load_population("location30")
    (data_directory / "location30").mkdir(parents=True)
    (data_directory / "location30/dataset_location.tgz").write_text("<html>Not found</html>")
    with pytest.raises(fedmia.InputError, match="is not the location30 data"):
        load_population("location30")


def test_fetch_downloads_and_verifies_from_a_local_server(data_directory, tmp_path, monkeypatch):
    def create_zip(name, content):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(name, content)
        return buffer.getvalue()

    server_directory = tmp_path / "served"
    server_directory.mkdir()
    (server_directory / "a.zip").write_bytes(create_zip("inner.zip", create_zip("a.csv", b"1,2")))
    (server_directory / "b.gz").write_bytes(gzip.compress(b"1,2"))
    (server_directory / "c").write_bytes(b"1,3")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=server_directory)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        sha256 = hashlib.sha256(b"1,2").hexdigest()
        valid_files = (
            DataFile("set/a.csv", f"{url}/a.zip", sha256, ("inner.zip", "a.csv")),
            DataFile("set/b.gz", f"{url}/b.gz", sha256),
        )
        invalid_files = (
            DataFile("set/c", f"{url}/c", sha256),
            DataFile("set/d", f"{url}/d", sha256),
            DataFile("set/e", url),
        )
        results = []
        for files in (valid_files, invalid_files):
            monkeypatch.setitem(
                DATASETS, "set", replace(DATASETS["heart"], name="set", files=files)
            )
            results.append(CliRunner().invoke(app, ["data", "fetch", "set"]))
        server.shutdown()
    assert [result.exit_code for result in results] == [0, 1]
    assert "100%" in results[0].stderr
    assert sorted(path.name for path in (tmp_path / "cache/set").iterdir()) == ["a.csv", "b.gz"]
    for cause in (
        "its SHA-256 is",
        "404",
        "no public download",
        f"save it as {tmp_path}/cache/set/d",
    ):
        assert cause in results[1].stderr


def test_list_shows_every_credit_and_licence(data_directory):
    output = CliRunner().invoke(app, ["data", "list"]).stdout
    assert all(spec.credit in output and spec.licence in output for spec in DATASETS.values())
    assert "heart (not here)" in output


@pytest.mark.parametrize(
    "path", sorted(SCENARIO_DIRECTORY.rglob("*.toml")), ids=lambda path: path.stem
)
def test_a_shipped_scenario_can_be_planned(path, tmp_path):
    scenario = fedmia.Scenario.from_file(path, {"trials": 1})
    if scenario.data.dataset_spec.missing_files:
        pytest.skip("its data set is not downloaded")
    overrides = {"defenses": ["none"]}
    if scenario.model.kind == "pretrained":  # A tiny checkpoint, so that nothing is downloaded.
        from tests.pretrained_models import save_checkpoint

        architectures = {"language-model": "gpt2", "pretrained-images": "resnet"}
        name = save_checkpoint(tmp_path, architectures.get(path.stem, "bert"))
        overrides |= {"model.name": name, "model.max_tokens": 16, "data.max_rows": 240}
    assert plan_study(scenario.replace(overrides), 1)


@requires_data
def test_heart_agrees_with_opacus():
    """The in-sample advantage of `loss` at ε = 1, in 10 trials of the paper's recipe on Opacus."""
    opacus = {
        "cleveland": (0.226, 0.045),
        "hungary": (0.238, 0.049),
        "switzerland": (0.472, 0.032),
        "va": (0.256, 0.022),
    }
    overrides = {
        "game.kind": "mixture",
        "attacks": ["loss"],
        "defenses": [{"kind": "local_dp", "epsilon": 1}],
    }
    trials = fedmia.run(fedmia.Scenario.from_file("paper/heart", overrides)).trials
    for hospital, advantages in trials.groupby("game.member_groups")["advantage_in_sample"]:
        mean, half_width = opacus[hospital]
        assert abs(advantages.mean() - mean) < half_width + 2.262 * advantages.sem()
