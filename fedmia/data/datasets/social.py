"""Built-in data sets of census records, students, defendants and check-ins."""

import tarfile
from pathlib import Path
from typing import IO, cast

import numpy as np
import pandas as pd

from fedmia.data.datasets.base import UCI_URL, DataFile, DatasetSpec
from fedmia.data.raw_table import RawTable
from fedmia.data.readers.frames import frame_to_raw_table

_ADULT_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
)
_ADULT_FILES = (
    DataFile(
        "adult/adult.data",
        f"{UCI_URL}/adult/adult.data",
        "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    ),
    DataFile(
        "adult/adult.test",
        f"{UCI_URL}/adult/adult.test",
        "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
    ),
)


def _read_adult(*paths: Path) -> pd.DataFrame:
    """Read the rows without missing values."""
    frame = pd.concat(
        pd.read_csv(path, names=_ADULT_COLUMNS, skipinitialspace=True, comment="|", na_values="?")
        for path in paths
    ).dropna()
    return frame.assign(income=frame["income"].str.rstrip("."))


# The census file's columns that Adult has too, by column index.
_CENSUS_COLUMNS = {
    0: "age",
    1: "workclass",
    4: "education",
    7: "marital-status",
    9: "occupation",
    10: "race",
    12: "sex",
    16: "capital-gain",
    17: "capital-loss",
    34: "native-country",
    41: "income",
}
# By column: `prefix of a census category=Adult category` pairs.
_ADULT_CATEGORY_BY_PREFIX = {
    "workclass": "Self-employed-n=Self-emp-not-inc|Self-employed-i=Self-emp-inc|Local=Local-gov"
    "|State=State-gov|Federal=Federal-gov|Without=Without-pay",
    "education": "Less=Preschool|1st=1st-4th|5th=5th-6th|7th=7th-8th|9th=9th|10th=10th|11th=11th"
    "|12th=12th|High=HS-grad|Some=Some-college|Associates degree-o=Assoc-voc"
    "|Associates degree-a=Assoc-acdm|Bach=Bachelors|Mast=Masters|Prof=Prof-school|Doct=Doctorate",
    "marital-status": "Never=Never-married|Married-c=Married-civ-spouse"
    "|Married-s=Married-spouse-absent|Married-A=Married-AF-spouse",
    "occupation": "Adm=Adm-clerical|Prof=Prof-specialty|Exec=Exec-managerial|Other=Other-service"
    "|Prec=Craft-repair|Mach=Machine-op-inspct|Hand=Handlers-cleaners|Tran=Transport-moving"
    "|Farm=Farming-fishing|Tech=Tech-support|Prot=Protective-serv|Priv=Priv-house-serv"
    "|Armed=Armed-Forces",
    "race": "Asian=Asian-Pac-Islander|Amer=Amer-Indian-Eskimo",
    "native-country": "South=South|Hong=Hong|Outlying=Outlying-US(Guam-USVI-etc)",
    "income": "-=<=50K|5=>50K",
}


def _read_census(census_path: Path, *adult_paths: Path) -> RawTable:
    """Concatenate the 1994 survey and Adult on their shared columns.

    Adult was extracted from that survey, so each duplicate row is assigned to one random source.
    """
    frame = pd.read_csv(
        census_path, header=None, skipinitialspace=True, usecols=[*_CENSUS_COLUMNS, 40]
    )
    frame = frame[frame[40] == 94].drop(columns=40).rename(columns=_CENSUS_COLUMNS)
    for name, pairs in _ADULT_CATEGORY_BY_PREFIX.items():
        categories_by_prefix = dict(pair.split("=", 1) for pair in pairs.split("|"))
        replacements = {
            census_category: adult_category
            for census_category in frame[name].unique()
            for prefix, adult_category in categories_by_prefix.items()
            if census_category.startswith(prefix)
        }
        frame[name] = frame[name].replace(replacements)
    shared_columns = list(frame.columns)
    combined = pd.concat(
        [
            frame.assign(source="census"),
            _read_adult(*adult_paths)[shared_columns].assign(source="adult"),
        ]
    )
    shuffled = combined.reset_index(drop=True).sample(frac=1, random_state=0)
    return frame_to_raw_table(shuffled.drop_duplicates(shared_columns).sort_index(), "census")


def _read_students(path: Path) -> RawTable:
    """Read the data without the earlier grades, which nearly determine the label."""
    frame = pd.read_csv(path, sep=";").drop(columns=["G1", "G2"])
    result = np.where(frame.pop("G3") >= 10, "pass", "fail")
    return frame_to_raw_table(frame.assign(result=result), "students")


def _read_compas(path: Path) -> RawTable:
    """Read ProPublica's row selection. `is_recid` is excluded, because it leaks the label."""
    feature_names = ["age", "c_charge_degree", "race", "age_cat", "sex", "priors_count"]
    frame = pd.read_csv(path)[[*feature_names, "days_b_screening_arrest", "two_year_recid"]]
    return frame_to_raw_table(frame[frame["days_b_screening_arrest"].abs() <= 30], "compas")


def _read_location30(path: Path) -> RawTable:
    with tarfile.open(path) as archive:
        frame = pd.read_csv(cast(IO[bytes], archive.extractfile("bangkok")), header=None)
    frame.columns = pd.Index(["class", *(f"place {number}" for number in range(446))])
    return frame_to_raw_table(frame, "location30")


SPECS = (
    DatasetSpec(
        name="adult",
        description="45,222 complete census records; income above $50,000",
        credit="Adult (Becker and Kohavi; UCI)",
        licence="CC BY 4.0",
        read=_read_adult,
        files=_ADULT_FILES,
        label="income",
    ),
    DatasetSpec(
        name="census",
        description="The 1994 Census-Income survey against Adult; income above $50,000",
        credit="Census-Income (KDD) (US Census Bureau; UCI) and Adult (Becker and Kohavi; UCI)",
        licence="CC BY 4.0",
        read=_read_census,
        files=(
            DataFile(
                "census/census-income.data.gz",
                f"{UCI_URL}/census-income-mld/census-income.data.gz",
                "3676a81db7d3528f3f8b9f3c699d0f0aa28db45e6e994fa0b8ed38327539ee86",
            ),
            *_ADULT_FILES,
        ),
        label="income",
        groups=("source",),
    ),
    DatasetSpec(
        name="students",
        description="649 pupils of 2 schools; passing Portuguese",
        credit="Student Performance (Cortez and Silva; UCI)",
        licence="CC BY 4.0",
        read=_read_students,
        files=(
            DataFile(
                "students/student-por.csv",
                "https://archive.ics.uci.edu/static/public/320/student+performance.zip",
                "a7594a11d7771c0efe1a740824e0e833da9c4cad07c39a9766a874575563fb3f",
                archive_members=("student.zip", "student-por.csv"),
            ),
        ),
        label="result",
        groups=("school",),
    ),
    DatasetSpec(
        name="compas",
        description="6,172 defendants; reoffending within two years",
        credit="COMPAS (Angwin, Larson, Mattu and Kirchner; ProPublica)",
        licence="none stated",
        read=_read_compas,
        files=(
            DataFile(
                "compas/compas-scores-two-years.csv",
                "https://raw.githubusercontent.com/propublica/compas-analysis/master/compas-scores-two-years.csv",
                "c451db85908b2f7fef1d83203bedf6b71ecda0d5af468d82ae62178f91d0cc7d",
            ),
        ),
        label="two_year_recid",
    ),
    DatasetSpec(
        name="location30",
        description="5,010 check-in profiles of 446 features; 30 classes",
        credit="Location30 (Shokri et al.), from Foursquare check-ins",
        licence="none stated",
        read=_read_location30,
        files=(
            DataFile(
                "location30/dataset_location.tgz",
                "https://raw.githubusercontent.com/privacytrustlab/datasets/master/dataset_location.tgz",
                "927203f85a868f8ee17a0ded1dc61699efe602167beabe34fbf45b4b1de94b33",
            ),
        ),
        label="class",
    ),
)
