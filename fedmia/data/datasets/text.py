"""Built-in text data sets."""

import zipfile
from pathlib import Path

import pandas as pd

from fedmia.data.datasets.base import UCI_URL, DataFile, DatasetSpec

_SENTENCE_FILES = {"amazon": "amazon_cells", "imdb": "imdb", "yelp": "yelp"}


def _read_sentences(path: Path) -> pd.DataFrame:
    """Read the publisher's archive, or a CSV file in which its three files are joined."""
    if path.suffix == ".csv":
        return pd.read_csv(path, usecols=["source", "text", "positive"], keep_default_na=False)
    rows = []
    with zipfile.ZipFile(path) as archive:
        for source, stem in _SENTENCE_FILES.items():
            content = archive.read(f"sentiment labelled sentences/{stem}_labelled.txt")
            # Not a CSV parser, because the sentences have unbalanced quotes.
            for line in content.splitlines():
                text, label = line.decode().rsplit("\t", 1)
                rows.append((source, " ".join(text.split()), int(label)))
    return pd.DataFrame(rows, columns=["source", "text", "positive"])


SPECS = (
    DatasetSpec(
        name="sentences",
        description="3,000 sentences from reviews on 3 websites; positive or negative",
        credit="Sentiment Labelled Sentences (Kotzias, Denil, de Freitas and Smyth; UCI)",
        licence="CC BY 4.0",
        read=_read_sentences,
        files=(
            DataFile(
                "sentences/sentences.zip",
                f"{UCI_URL}/00331/sentiment%20labelled%20sentences.zip",
                alternative_name="sentences/sentences.csv",
            ),
        ),
        label="positive",
        text="text",
        groups=("source",),
    ),
)
