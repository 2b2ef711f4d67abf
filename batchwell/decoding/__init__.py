"""From a recogniser's scores to words and times: beam search, n-gram models and forced alignment."""

from batchwell.decoding.beam_search import BeamSearch
from batchwell.decoding.ngrams import write_arpa

__all__ = ["BeamSearch", "write_arpa"]
