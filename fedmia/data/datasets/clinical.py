"""Built-in clinical data sets."""

from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pandas as pd

from fedmia.data.datasets.base import UCI_URL, DataFile, DatasetSpec
from fedmia.data.raw_table import RawTable
from fedmia.data.readers.frames import frame_to_raw_table

_RAND_FEATURES = (
    *("logc", "idp", "lpi", "fmde", "physlm", "disea", "hlthg", "hlthf", "hlthp"),
    *("linc", "lfam", "educdec", "xage", "female", "child", "black", "mhi"),
)


def _read_rand() -> RawTable:
    """Read each person's first year. The public loader of statsmodels omits the site."""
    path = distribution("statsmodels").locate_file("statsmodels/datasets/randhie/src/randhie.csv")
    person_years = pd.read_csv(
        str(path), usecols=[*_RAND_FEATURES, "site", "zper", "year", "mdvis"]
    )
    first_years = person_years.loc[person_years.groupby("zper")["year"].idxmin()].sort_index()
    visits = np.where(first_years["mdvis"] >= 2, "two or more", "fewer than two")
    return frame_to_raw_table(first_years[[*_RAND_FEATURES, "site"]].assign(visits=visits), "rand")


_DIABETES_COLUMNS = ("age", "sex", "bmi", "bp", "tc", "ldl", "hdl", "tch", "ltg", "glu")


def _read_diabetes() -> RawTable:
    directory = Path(str(distribution("scikit-learn").locate_file("sklearn/datasets/data")))
    features = np.loadtxt(directory / "diabetes_data_raw.csv.gz")
    progression = np.loadtxt(directory / "diabetes_target.csv.gz")
    patients = pd.DataFrame(features, columns=_DIABETES_COLUMNS).assign(progression=progression)
    return frame_to_raw_table(patients, "diabetes")


_HEART_COLUMNS = (
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg"),
    *("thalach", "exang", "oldpeak", "slope", "ca", "thal", "num"),
)
_HEART_FILES = {
    "cleveland": "a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8",
    "hungarian": "d1ad108f785768cd3d7e82dc522e6f5a61eea93cccfb3a46ee8076f73fc3d796",
    "switzerland": "834a405ccf5b66ab4056bb77794adc8df0b7125186454c0a1d002d33c6c3b314",
    "va": "e7c93d8d0d2acdadfa4c5e8de768e2191e7f618b952e29623f1f0d5949ff6b8f",
}


def _read_heart(*paths: Path) -> RawTable:
    patients = pd.concat(
        pd.read_csv(path, names=_HEART_COLUMNS, dtype=float, na_values="?").assign(hospital=name)
        for name, path in zip(("cleveland", "hungary", "switzerland", "va"), paths, strict=True)
    )
    disease = np.where(patients.pop("num") > 0, "present", "absent")
    return frame_to_raw_table(patients.assign(disease=disease), "heart")


# Baseline variables, without the date and hour of randomization, which identify the hospital.
_IST_FEATURES = (
    *("RDELAY", "RCONSC", "SEX", "AGE", "RSLEEP", "RATRIAL", "RCT", "RVISINF", "RHEP24", "RASP3"),
    *("RSBP", *(f"RDEF{number}" for number in range(1, 9)), "STYPE", "RXASP", "RXHEP"),
)
_IST_OUTCOMES = {1: "dead or dependent", 2: "dead or dependent", 3: "independent", 4: "independent"}


def _read_ist(path: Path) -> RawTable:
    groups = {"HOSPNUM": "hospital", "COUNTRY": "country"}
    patients = pd.read_csv(path, usecols=[*_IST_FEATURES, *groups, "OCCODE"], encoding="latin-1")
    outcome = patients.pop("OCCODE").map(_IST_OUTCOMES)
    return frame_to_raw_table(patients.rename(columns=groups).assign(outcome=outcome), "ist")


_TEXAS_LABEL = "PRINC_SURG_PROC_CODE"
_TEXAS_GROUPS = ("PUBLIC_HEALTH_REGION", "THCIC_ID")
_TEXAS_CODES = (
    *("SEX_CODE", "RACE", "ETHNICITY", "PAT_AGE", "PAT_STATUS", "ADMIT_WEEKDAY"),
    *("TYPE_OF_ADMISSION", "SOURCE_OF_ADMISSION", "FIRST_PAYMENT_SRC", "SECONDARY_PAYMENT_SRC"),
    *("TYPE_OF_BILL", "HCFA_MDC", "APR_MDC", "RISK_MORTALITY", "ILLNESS_SEVERITY"),
)


def _read_texas(path: Path) -> RawTable:
    """Read the stays with the 100 most frequent procedures, and the available feature columns."""
    code_columns = (_TEXAS_LABEL, *_TEXAS_GROUPS, *_TEXAS_CODES)

    def is_selected(name: str) -> bool:
        is_charge = name.endswith("_AMOUNT") or name.startswith("TOTAL_")
        return is_charge or name in (*code_columns, "LENGTH_OF_STAY")

    stays = pd.read_csv(
        path,
        sep="\t",
        usecols=is_selected,
        dtype=str,
        encoding="latin-1",
        index_col=False,
        quoting=3,
    ).apply(lambda column: column.str.strip(' "').replace("", None))
    top_procedures = stays[_TEXAS_LABEL].value_counts().sort_index().nlargest(100).index
    stays = stays[stays[_TEXAS_LABEL].isin(top_procedures)]
    # The file marks a suppressed or invalid amount with a symbol.
    amounts = {
        name: pd.to_numeric(stays[name], errors="coerce")
        for name in stays
        if name not in code_columns
    }
    # Codes are not numbers: 0331 and 331 are different procedures.
    label = {_TEXAS_LABEL: "procedure " + stays[_TEXAS_LABEL]}
    return frame_to_raw_table(stays.assign(**amounts, **label), "texas")


SPECS = (
    DatasetSpec(
        name="rand",
        description="5,912 people at 6 sites; two or more doctor's visits in a year",
        credit="RAND Health Insurance Experiment, as shipped by statsmodels",
        licence="public domain",
        read=_read_rand,
        label="visits",
        groups=("site",),
    ),
    DatasetSpec(
        name="diabetes",
        description="442 patients; disease progression after a year (regression)",
        credit="Diabetes (Efron, Hastie, Johnstone and Tibshirani), as shipped by scikit-learn",
        read=_read_diabetes,
        label="progression",
        task="regression",
    ),
    DatasetSpec(
        name="heart",
        description="920 patients of 4 hospitals; heart disease",
        credit="Heart Disease (Janosi, Steinbrunn, Pfisterer and Detrano; UCI)",
        licence="CC BY 4.0",
        read=_read_heart,
        files=tuple(
            DataFile(
                f"heart/processed.{site}.data",
                f"{UCI_URL}/heart-disease/processed.{site}.data",
                sha256,
            )
            for site, sha256 in _HEART_FILES.items()
        ),
        label="disease",
        groups=("hospital",),
        categorical=("cp", "restecg", "slope", "thal"),
        # A cholesterol or blood pressure of 0 was not measured.
        missing_by_column={"chol": ("0",), "trestbps": ("0",)},
    ),
    DatasetSpec(
        name="ist",
        description="19,435 stroke patients, 466 hospitals, 36 countries; six-month independence",
        credit="International Stroke Trial (Sandercock, Niewada and Czlonkowska; Edinburgh)",
        licence="ODC-By",
        read=_read_ist,
        files=(
            DataFile(
                "ist/IST.csv", "https://datashare.ed.ac.uk/handle/10283/124 (IST_corrected.csv)"
            ),
        ),
        label="outcome",
        groups=("hospital", "country"),
        min_group_rows=100,
    ),
    DatasetSpec(
        name="texas",
        description="Hospital stays; the 100 most frequent procedures. Untested on the real file",
        credit="Texas Hospital Inpatient Discharge Public Use Data File (Texas DSHS)",
        licence="its data use agreement",
        read=_read_texas,
        files=(
            DataFile(
                "texas/PUDF_base1q2006_tab.txt",
                "https://www.dshs.texas.gov/THCIC/Hospitals/Download.shtm",
            ),
        ),
        label=_TEXAS_LABEL,
        groups=_TEXAS_GROUPS,
        min_group_rows=100,
        categorical=_TEXAS_CODES,
    ),
)
