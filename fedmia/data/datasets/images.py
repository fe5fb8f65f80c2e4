"""Built-in image data sets."""

import gzip
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from fedmia.data.datasets.base import DataFile, DatasetSpec
from fedmia.data.raw_table import RawTable
from fedmia.data.readers.array_file import arrays_to_raw_table

_IDX_NAMES = ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz")


def _read_digits() -> RawTable:
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    matrix = np.loadtxt(str(path), delimiter=",", dtype=np.uint8)
    return arrays_to_raw_table(
        {"images": matrix[:, :-1].reshape(-1, 8, 8), "class": matrix[:, -1]}, "digits"
    )


def _read_idx(images_path: Path, labels_path: Path) -> RawTable:
    pixels = np.frombuffer(gzip.decompress(images_path.read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress(labels_path.read_bytes()), np.uint8, offset=8)
    return arrays_to_raw_table(
        {"images": pixels.reshape(-1, 28, 28), "class": labels}, images_path.parent.name
    )


def _create_idx_files(directory: str, url: str, *hashes: str) -> tuple[DataFile, ...]:
    pairs = zip(_IDX_NAMES, hashes, strict=True)
    return tuple(DataFile(f"{directory}/{name}", f"{url}/{name}", sha256) for name, sha256 in pairs)


SPECS = (
    DatasetSpec(
        name="digits",
        description="1,797 handwritten digits of 8 × 8",
        credit="Handwritten digits (Alpaydin and Kaynak; UCI), as shipped by scikit-learn",
        licence="CC BY 4.0",
        read=_read_digits,
        label="class",
    ),
    DatasetSpec(
        name="mnist",
        description="10,000 handwritten digits of 28 × 28 (the test split)",
        credit="MNIST (LeCun, Cortes and Burges)",
        licence="not confirmed",
        read=_read_idx,
        files=_create_idx_files(
            "mnist",
            "http://yann.lecun.com/exdb/mnist",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
        label="class",
    ),
    DatasetSpec(
        name="fashion-mnist",
        description="10,000 garments of 28 × 28 (the test split)",
        credit="Fashion-MNIST (Xiao, Rasul and Vollgraf; Zalando)",
        licence="MIT",
        read=_read_idx,
        files=_create_idx_files(
            "fashion-mnist",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
        label="class",
    ),
)
