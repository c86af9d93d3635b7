"""The IMDB film reviews, as rows of word numbers."""

import os
import re
from collections import Counter
from itertools import chain

import numpy as np

from bnnz._core.errors import require_count
from bnnz.datasets._sources import Data, by_half, files, is_in_class_folder, locate

_URL = "https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz"
_SHA256 = "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe"
_CLASSES = ("neg", "pos")
_PADDING, _UNKNOWN, _FIRST_WORD = 0, 1, 2
_WORD = re.compile(r"\w+(?:'\w+)*")


def imdb(
    path: str | os.PathLike[str] | None = None, *, num_words: int = 20_000, length: int = 100
) -> tuple[Data, Data]:
    """The IMDB reviews: 25,000 for training and 25,000 for testing, half of them positive.

    Args:
        path: The official archive, or a folder with `train/pos`, `train/neg`, `test/pos` and
            `test/neg` in it. By default the archive is downloaded once, as for `cifar10`.
        num_words: The size of the vocabulary. Index 0 is padding, and 1 is any rare word. The
            indices from 2 on are the training reviews' words, in lower case, most frequent first.
        length: The number of words kept from the end of each review. A shorter review is padded at
            the front.

    Returns:
        `(train, test)`, each a named tuple `(x, y)`. x is int32, of shape (rows, length), and y is
        1 for a positive review. The rows are shuffled, so the first n form a random subset.

    Reference:
        Maas, Daly, Pham, Huang, Ng and Potts (2011), Learning word vectors for sentiment analysis.
    """
    require_count("num_words", num_words, _FIRST_WORD + 1)
    require_count("length", length)
    source = locate(path, _URL, _SHA256)
    found = files(source, lambda name: name.suffix == ".txt" and is_in_class_folder(name, _CLASSES))
    train, test = by_half(source, list(found), _CLASSES)
    counts = Counter(chain.from_iterable(map(_words, train.x)))
    commonest = sorted(counts, key=lambda word: (-counts[word], word))[: num_words - _FIRST_WORD]
    numbers = {word: number for number, word in enumerate(commonest, _FIRST_WORD)}

    def encode(half: Data) -> Data:
        x = np.full((len(half.y), length), _PADDING, np.int32)
        for row, review in zip(x, half.x, strict=True):
            last = _words(review)[-length:]
            row[length - len(last) :] = [numbers.get(word, _UNKNOWN) for word in last]
        return Data(x, half.y)

    return encode(train), encode(test)


def _words(review: bytes) -> list[str]:
    return _WORD.findall(review.decode(errors="replace").lower().replace("<br />", " "))
