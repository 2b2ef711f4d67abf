"""N-gram language models in the ARPA format: estimating one, and reading one as people have it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from batchwell.datamodules.formats.text import read_lines
from batchwell.errors.arguments import whole_number
from batchwell.saving.whole_files import write_whole

START, END, UNKNOWN = MARKERS = ("<s>", "</s>", "<unk>")
MAX_ORDER = 6  # KenLM's, as its wheels are built
_NEVER = -99  # the format's logarithm of zero

Ngram = tuple[str, ...]


class ArpaFacts(NamedTuple):
    """A model's order, and its words without the markers."""

    order: int
    words: list[str]


def write_arpa(
    sentences: Iterable[Sequence[str]], path: str | Path, *, order: int = 3, vocabulary: Iterable[str] = ()
) -> None:
    """Estimates an interpolated Kneser-Ney model, with one discount per order (Chen and Goodman 1999).

    Args:
        sentences: Each a list of words or symbols.
        path: The ARPA file to write.
        order: The length of the longest n-grams.
        vocabulary: Further words, which get the share of those never seen.
    """
    if whole_number("order", order) > MAX_ORDER:
        raise ValueError(f"order may be at most {MAX_ORDER}, but got {order}.")
    counts = _kneser_ney_counts(sentences, order)
    words = sorted({END, UNKNOWN, *vocabulary, *(ngram[0] for ngram in counts[0])} - {START})
    probabilities: dict[Ngram, float] = {}
    backoffs: dict[Ngram, float] = {}
    for length, counted in enumerate(counts, 1):
        frequencies = Counter(counted.values())
        discount = (frequencies[1] + 0.5) / (frequencies[1] + 2 * frequencies[2] + 1)  # Ney's, kept inside (0, 1)
        totals, followers = Counter[Ngram](), Counter(ngram[:-1] for ngram in counted)
        for ngram, count in counted.items():
            totals[ngram[:-1]] += count
        backoffs |= {context: discount * followers[context] / total for context, total in totals.items()}
        for ngram in counted if length > 1 else [(word,) for word in words]:
            lower = probabilities[ngram[1:]] if length > 1 else 1 / len(words)
            own = max(counted[ngram] - discount, 0) / totals[ngram[:-1]]
            probabilities[ngram] = own + backoffs[ngram[:-1]] * lower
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


def _kneser_ney_counts(sentences: Iterable[Sequence[str]], order: int) -> list[Counter[Ngram]]:
    """The longest n-grams and those that start a sentence count occurrences; others count the words before them."""
    counts = [Counter[Ngram]() for _ in range(order)]
    for sentence in sentences:
        if isinstance(sentence, str):
            raise TypeError(f"A sentence is a list of words, but got the string {sentence!r:.80}. Split it.")
        padded = (START, *(word for word in sentence if word not in (START, END)), END)
        for stop in range(2, len(padded) + 1):
            ngram = padded[max(stop - order, 0) : stop]
            counts[len(ngram) - 1][ngram] += 1
    if not any(counts):
        raise ValueError("A language model needs at least one sentence.")
    for length in range(order - 1, 0, -1):
        counts[length - 1].update(ngram[1:] for ngram in counts[length])
    return counts


def copy_for_kenlm(source: Path, target: Path) -> ArpaFacts:
    """Copies an ARPA file into the strict form that KenLM reads: no preamble, tabs, and an order of at least 2."""
    declared, words, lines = list[int](), list[str](), read_lines(source)
    if not any(line == "\\data\\" for _, line in lines):
        raise ValueError(f"{source} is no ARPA language model: it has no line \\data\\.")
    with target.open("w", encoding="utf-8") as file:
        file.write("\\data\\\n")
        file.writelines(f"{text}\n" for text in _strict_lines(source, lines, declared, words))
    return ArpaFacts(len(declared), [word for word in words if word.lower() not in MARKERS])


def _strict_lines(
    source: Path, lines: Iterator[tuple[int, str]], declared: list[int], words: list[str]
) -> Iterator[str]:
    """Also fills `declared` with the number of n-grams of each length, and `words` with the unigrams."""
    length = count = 0
    for number, line in lines:
        if not length and (size := re.fullmatch(r"ngram\s+\d+\s*=\s*(\d+)", line)):
            declared.append(int(size[1]))
            yield f"ngram {len(declared)}={declared[-1]}"
        elif line == (f"\\{length + 1}-grams:" if length < len(declared) else "\\end\\"):
            if length and count != declared[length - 1]:
                raise ValueError(f"{source} declares {declared[length - 1]:,} {length}-grams, but holds {count:,}.")
            if len(declared) == 1:
                yield "\n\\2-grams:" if length else "ngram 2=0"
            yield f"\n{line}"
            if (length := length + 1) > len(declared):
                return
            count = 0
        elif length and len(fields := line.split()) - length in (1, 2):
            count += 1
            words += fields[1:2] if length == 1 else ()
            yield "\t".join([fields[0], " ".join(fields[1 : length + 1]), *fields[length + 1 :]])
        else:
            raise ValueError(f"{source}, line {number}: {line[:80]!r} is not what the ARPA format has there.")
    raise ValueError(f"{source} is truncated: it has no line \\end\\.")
