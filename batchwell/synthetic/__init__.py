"""Small, learnable corpora in the true file formats."""

from batchwell.synthetic.timit import write_timit
from batchwell.synthetic.youtube8m import write_youtube8m

__all__ = ["write_timit", "write_youtube8m"]
