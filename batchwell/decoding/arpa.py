"""The ARPA format of n-gram language models: writing it, and reading it as people have it."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

from batchwell.datamodules.formats.text import read_lines
from batchwell.saving.whole_files import write_whole

START, END, UNKNOWN = MARKERS = ("<s>", "</s>", "<unk>")
_NEVER = -99  # the format's logarithm of zero

Ngram = tuple[str, ...]


def save_arpa(path: str | Path, probabilities: Mapping[Ngram, float], backoffs: Mapping[Ngram, float]) -> None:
    """Writes the probability of each n-gram, and the back-off weight of each that is a context."""
    sections = defaultdict(list)
    for ngram in sorted({*probabilities, (START,)}):
        score = math.log10(probabilities[ngram]) if ngram in probabilities else _NEVER
        backoff = f"\t{math.log10(backoffs[ngram]):.6f}" if ngram in backoffs else ""
        sections[len(ngram)].append(f"{score:.6f}\t{' '.join(ngram)}{backoff}\n")
    with write_whole(Path(path).expanduser()) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(["\\data\\\n", *(f"ngram {size}={len(sections[size])}\n" for size in sorted(sections))])
        for size in sorted(sections):
            file.writelines([f"\n\\{size}-grams:\n", *sections[size]])
        file.write("\n\\end\\\n")


def copy_for_kenlm(source: Path, file: TextIO) -> tuple[int, list[str]]:
    """Copies an ARPA file into the strict form that KenLM reads: no preamble, tabs, and an order of at least 2.

    It returns the model's order, and its words without the markers.
    """
    lines = read_lines(source)
    if not any(line == "\\data\\" for _, line in lines):
        raise ValueError(f"{source} is no ARPA language model: it has no line \\data\\.")
    file.write("\\data\\\n")
    declared: list[int] = []  # the number of n-grams of each length
    words: list[str] = []
    length = count = 0  # of the n-grams in the present section
    for number, line in lines:
        fields = line.split()
        next_heading = f"\\{length + 1}-grams:" if length < len(declared) else "\\end\\"
        if not length and (size := re.fullmatch(r"ngram\s+\d+\s*=\s*(\d+)", line)):
            declared.append(int(size[1]))
            file.write(f"ngram {len(declared)}={declared[-1]}\n")
        elif line == next_heading:
            if length and count != declared[length - 1]:
                raise ValueError(f"{source} declares {declared[length - 1]:,} {length}-grams, but holds {count:,}.")
            if len(declared) == 1:  # a unigram model gets an empty section of bigrams
                file.write("\n\\2-grams:\n" if length else "ngram 2=0\n")
            file.write(f"\n{line}\n")
            length, count = length + 1, 0
            if length > len(declared):
                return len(declared), [word for word in words if word.lower() not in MARKERS]
        elif length and len(fields) - length in (1, 2):  # a score, the words, and perhaps a back-off weight
            count += 1
            if length == 1:
                words.append(fields[1])
            file.write("\t".join([fields[0], " ".join(fields[1 : length + 1]), *fields[length + 1 :]]) + "\n")
        else:
            raise ValueError(f"{source}, line {number}: {line[:80]!r} is not what the ARPA format has there.")
    raise ValueError(f"{source} is truncated: it has no line \\end\\.")
