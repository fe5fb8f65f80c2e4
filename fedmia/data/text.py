"""Encodes free text as hashed words, which needs no vocabulary and no download."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np

from fedmia.core.arrays import FloatArray

# Chinese, Japanese and Thai have no spaces between words, so each character counts as a word.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# `\w` omits the vowel signs of Indic scripts and other combining marks.
_MARKS = r"\u0300-\u036f\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_MARKS}])+")


def split_words(text: str) -> list[str]:
    """Return the words of `text`, without punctuation, letter case and Unicode variants."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def has_word(text: str) -> bool:
    """Return whether `text` has more than punctuation, symbols and spaces."""
    return bool(_WORD.search(text))


def write_hashed_words(texts: Sequence[str], out: FloatArray) -> None:
    """Set the entry of each word's hash bucket to 1 in the zero-filled (texts, buckets) `out`."""
    get_bucket = cache(lambda word: zlib.crc32(word.encode()) % out.shape[1])
    buckets = [[*map(get_bucket, split_words(text))] for text in texts]
    row_indices = np.repeat(np.arange(len(texts)), [*map(len, buckets)])
    out[row_indices, np.fromiter(chain.from_iterable(buckets), dtype=np.int64)] = 1
