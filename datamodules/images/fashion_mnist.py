"""Fashion-MNIST (Xiao, Rasul and Vollgraf 2017; MIT), binarized afresh in every epoch."""

from batchwell.datamodules.images.mnist import FILES as MNIST_FILES
from batchwell.datamodules.images.mnist import BinarizedMNISTDataModule, idx_files

FILES = idx_files(
    (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    ),
    train_images="c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    train_labels="bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    test_images="5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    test_labels="0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
)
_MNIST_BY_DIGEST = {file.digest: "MNIST" for files in MNIST_FILES.values() for file in files}


class BinarizedFashionMNISTDataModule(BinarizedMNISTDataModule):
    """Fashion-MNIST, with the options, splits and batches of `BinarizedMNISTDataModule`.

    Its files have MNIST's names, and lie in `FashionMNIST`, `FashionMNIST/raw`, `fashion-mnist` or `data_dir` itself.
    """

    name = "Fashion-MNIST"
    _files = FILES
    _folders = ("FashionMNIST", "FashionMNIST/raw", "fashion-mnist")
    _lookalikes = _MNIST_BY_DIGEST
