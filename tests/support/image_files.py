"""Tiny image files in the real formats."""

import dataclasses
import gzip
import hashlib
import struct

import numpy as np
from scipy.io import savemat

from batchwell.datamodules.images import mnist


def idx_bytes(values):
    return struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape) + values.astype(np.uint8).tobytes()


def amat_bytes(images, end="\n"):
    return "".join(" ".join(map(str, image.ravel().astype(int))) + end for image in images).encode()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def write_mnist(folder, train=30, test=10, name="{}-{}-idx{}-ubyte"):
    rng, parts = np.random.default_rng(0), {}
    for part, size in (("train", train), ("t10k", test)):
        images, labels = parts[part] = rng.integers(0, 256, (size, 28, 28), np.uint8), rng.integers(0, 10, size)
        save(folder / name.format(part, "images", 3), idx_bytes(images))
        save(folder / name.format(part, "labels", 1), idx_bytes(labels))
    return parts


def publish_mnist(folder, monkeypatch):
    """Lets the digests of the files in a folder stand in for the published ones."""

    def as_published(file):
        (path,) = folder.glob(f"{file.name.removesuffix('.gz')}*")
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return dataclasses.replace(file, digest=hashlib.sha256(content).hexdigest())

    for part, files in mnist.FILES.items():
        monkeypatch.setitem(mnist.FILES, part, [*map(as_published, files)])


def write_static_mnist(folder, spell=amat_bytes, suffix=""):
    rng = np.random.default_rng(0)
    parts = {part: rng.random((size, 28, 28)) < 0.2 for part, size in (("train", 12), ("valid", 5), ("test", 20))}
    for part, images in parts.items():
        save(folder / f"binarized_mnist_{part}.amat{suffix}", spell(images))
    return parts


def write_chardata(folder, train=30, test=10):
    """Returns the upright images. Image i has alphabet i % 50 and character i // 50 + 1."""
    rng, parts, variables = np.random.default_rng(0), {}, {}
    for prefix, size in (("", train), ("test", test)):
        images = parts[prefix or "train"] = rng.random((size, 28, 28), np.float32)
        variables[f"{prefix}data"] = images.transpose(0, 2, 1).reshape(size, 784).T
        variables[f"{prefix}target"] = np.eye(50, dtype=np.uint8)[np.arange(size) % 50].T
        variables[f"{prefix}targetchar"] = np.arange(size)[None] // 50 + 1
    folder.mkdir(parents=True, exist_ok=True)
    savemat(folder / "chardata.mat", variables)
    return parts
