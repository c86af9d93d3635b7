"""The large data sets, from small files in each layout, and from a server of our own."""

import functools
import gzip
import hashlib
import http.server
import io
import os
import pickle
import shutil
import struct
import threading

import numpy as np
import pytest
from PIL import Image

import bnnz
from bnnz.datasets import _cifar10, _fashion_mnist, _imdb

IMAGES = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(60) * 7 % 10
BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
REVIEWS = {
    "train/pos/1_9.txt": "Good, good film.<br /><br />Don't miss it",
    "train/neg/1_2.txt": "A BAD film; not good",
    "train/unsup/0_0.txt": "zebra " * 9,
    "train/urls_pos.txt": "zebra " * 9,
    "train/pos/._1_9.txt": "zebra " * 9,
    "test/pos/0_8.txt": "Zebra zebra zebra zebra film",
    "test/neg/0_1.txt": "",
}


class Python2Pickler(pickle._Pickler):
    """The official batches hold Python 2's strings, which stand for both text and bytes."""

    def save(self, value, **options):
        if not isinstance(value, str | bytes):
            return super().save(value, **options)
        raw = value.encode() if isinstance(value, str) else value
        return self.write(pickle.BINSTRING + struct.pack("<i", len(raw)) + raw)


def batches(kind):
    for name, rows in zip(BATCHES, np.arange(60).reshape(6, 10), strict=True):
        planes = np.hstack([IMAGES[rows, :, :, colour].reshape(10, -1) for colour in range(3)])
        if kind == "binary":
            yield f"{name}.bin", np.c_[LABELS[rows], planes].astype(np.uint8).tobytes()
        else:
            Python2Pickler(file := io.BytesIO(), 2).dump(
                {"data": planes, "labels": LABELS[rows].tolist()}
            )
            yield name, file.getvalue().replace(b"numpy._core", b"numpy.core")


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pictures():
    for row, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        yield f"{'train' if row < 50 else 'test'}/{_cifar10._CLASSES[label]}/{row}.png", png(image)


def make(folder, contents, packing=None):
    for name, content in dict(contents).items():
        (path := folder / "data" / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return (
        shutil.make_archive(folder / "set", packing, folder / "data")
        if packing
        else folder / "data"
    )


@pytest.mark.parametrize("packing", [None, "gztar", "zip"])
@pytest.mark.parametrize("kind", ["python", "binary"])
def test_cifar_batches(kind, packing, tmp_path):
    train, test = bnnz.datasets.cifar10(make(tmp_path, batches(kind), packing))
    assert (len(train.x), train.x.dtype) == (50, np.float32)
    np.testing.assert_allclose(np.concatenate([train.x, test.x]), IMAGES / 255, rtol=1e-6)
    np.testing.assert_array_equal(np.r_[train.y, test.y], LABELS)


def test_cifar_images_keep_their_labels_and_come_in_one_mixed_order(tmp_path):
    train, test = bnnz.datasets.cifar10(make(tmp_path, pictures()) / "top")
    row_of = {image.tobytes(): row for row, image in enumerate(IMAGES)}
    rows = [row_of[np.uint8(np.round(255 * x)).tobytes()] for x in (*train.x, *test.x)]
    assert sorted(rows[:50]) + sorted(rows[50:]) == list(range(60))
    np.testing.assert_array_equal(np.r_[train.y, test.y], LABELS[rows])
    assert len(set(train.y[:10])) > 2
    np.testing.assert_equal(bnnz.datasets.cifar10(make(tmp_path, {}, "tar")), (train, test))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"notes.txt": ""}, "neither CIFAR-10's batches"),
        (list(batches("binary"))[1:], "lacks data_batch_1"),
        ([*batches("binary"), ("test_batch.bin", b"cut")], "test_batch.bin .* not a batch"),
        ([*batches("python"), ("test_batch", pickle.dumps(Trap()))], "asks for .*mkdir"),
        (list(pictures())[:-1], "no files in test/cat"),
        ([*pictures(), ("test/dog/a.jpg", "text")], "a.jpg .* not an image"),
        ([*pictures(), ("test/dog/a.png", png(IMAGES[0, :9]))], "not 32 by 32"),
        ([*pictures(), ("copy/test/dog/a.png", png(IMAGES[0]))], "several copies"),
    ],
    ids=range(8),
)
def test_faulty_cifar(contents, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        bnnz.datasets.cifar10(make(tmp_path, contents))
    assert os.listdir() == ["data"]


@pytest.mark.parametrize("packing", [None, "gztar"])
def test_imdb_numbers_the_training_words_by_frequency(packing, tmp_path):
    train, test = bnnz.datasets.imdb(make(tmp_path, REVIEWS, packing), num_words=7, length=5)
    good, film, a, bad, dont, rare = 2, 3, 4, 5, 6, 1
    expected = [[a, bad, film, rare, good], [good, film, dont, rare, rare]]
    assert train.x[np.argsort(train.y)].tolist() == expected
    assert test.x[np.argsort(test.y)].tolist() == [[0] * 5, [rare] * 4 + [film]]
    longer, _ = bnnz.datasets.imdb(make(tmp_path, {}), num_words=7, length=6)
    assert longer.x[longer.y == 0].tolist() == [[0, *expected[0]]]


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def fashion(name=str, pack=bytes):
    for half, rows in (("train", slice(50)), ("t10k", slice(50, None))):
        yield name(f"{half}-images-idx3-ubyte"), pack(idx(IMAGES[rows, :28, :28, 0]))
        yield name(f"{half}-labels-idx1-ubyte"), pack(idx(LABELS[rows].astype(np.uint8)))


def zipped_fashion():
    return dict(fashion("{}.gz".format, gzip.compress))


@pytest.mark.parametrize(
    ("contents", "packing"),
    [(zipped_fashion(), None), (dict(fashion(lambda name: name.replace("-idx", ".idx"))), "zip")],
    ids=["gz", "unpacked"],
)
def test_fashion_mnist(contents, packing, tmp_path):
    train, test = bnnz.datasets.fashion_mnist(make(tmp_path, contents, packing))
    assert (len(train.x), train.x.dtype) == (50, np.float32)
    np.testing.assert_allclose(np.r_[train.x, test.x], IMAGES[:, :28, :28, :1] / 255, rtol=1e-6)
    np.testing.assert_array_equal(np.r_[train.y, test.y], LABELS)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (list(fashion())[1:], "lacks train-images-idx3-ubyte"),
        (list(fashion(pack=lambda content: content[:-1])), "train-images.* is damaged"),
        (list(fashion(pack=lambda content: gzip.compress(content)[:-9])), "is damaged"),
        ([*fashion(), ("t10k-labels-idx1-ubyte", idx(IMAGES[0, 0, :, 0]))], "each have a label"),
        ([*fashion(), *fashion("mnist/{}".format)], "several copies"),
    ],
    ids=range(5),
)
def test_faulty_fashion_mnist(contents, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        bnnz.datasets.fashion_mnist(make(tmp_path, contents))


def test_fashion_mnist_is_downloaded(tmp_path, monkeypatch):
    folder = make(tmp_path, contents := zipped_fashion()) / "top"
    digests = {name[:-3]: hashlib.md5(content).hexdigest() for name, content in contents.items()}
    monkeypatch.setattr(_fashion_mnist, "_MD5", digests)
    monkeypatch.setenv("BNNZ_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(_fashion_mnist, "_URL", f"http://127.0.0.1:{server.server_port}")
        np.testing.assert_equal(bnnz.datasets.fashion_mnist(), bnnz.datasets.fashion_mnist(folder))
        server.shutdown()


def test_bad_paths(tmp_path):
    os.truncate(cut := make(tmp_path, pictures(), "gztar"), 100_000)
    for path, kind, message in [
        (tmp_path / "absent", FileNotFoundError, "absent"),
        (7, TypeError, "path must be"),
        (__file__, ValueError, "not a tar or zip"),
        (cut, ValueError, "damaged"),
        (tmp_path, ValueError, "no files in train/neg"),
    ]:
        with pytest.raises(kind, match=message):
            bnnz.datasets.imdb(path)


def test_a_download_is_checked_and_made_once(tmp_path, monkeypatch):
    archive, cache = make(tmp_path, REVIEWS, "gztar"), tmp_path / "cache"
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("BNNZ_DATA", str(cache))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(_imdb, "_URL", f"http://127.0.0.1:{server.server_port}/set.tar.gz")
        with pytest.raises(OSError, match=r"(?s)does not match.*pass its path"):
            bnnz.datasets.imdb()
        assert not os.listdir(cache)
        with open(archive, "rb") as file:
            monkeypatch.setattr(_imdb, "_SHA256", hashlib.file_digest(file, "sha256").hexdigest())
        first = bnnz.datasets.imdb()
        os.rename(archive, tmp_path / "moved")
        np.testing.assert_equal(bnnz.datasets.imdb(), first)
        server.shutdown()
    np.testing.assert_equal(bnnz.datasets.imdb(tmp_path / "moved"), first)
