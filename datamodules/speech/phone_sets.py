"""TIMIT's three phone sets, which Fuel's files use too."""

from typing import Literal

from batchwell.errors.arguments import one_of

PhoneSet = Literal[61, 48, 39]

_PHONES = """
    aa ae ah ao aw ax ax-h axr ay b bcl ch d dcl dh dx eh el em en eng epi er ey f g gcl h# hh hv ih ix iy jh k kcl
    l m n ng nx ow oy p pau pcl q r s sh t tcl th uh uw ux v w y z zh
"""
# The foldings of Lee and Hon (1989), as Kaldi has them. Phones that are not named stay.
_FROM_61_TO_48 = """
    ax-h:ax axr:er bcl:vcl dcl:vcl em:m eng:ng gcl:vcl h#:sil hv:hh kcl:cl nx:n pau:sil pcl:cl tcl:cl ux:uw
"""
_FROM_48_TO_39 = """
    ao:aa ax:ah cl:sil el:l en:n epi:sil ix:ih vcl:sil zh:sh
"""

PHONES = tuple(_PHONES.split())
GLOTTAL_STOP = "q"

_FOLDINGS = [dict(pair.split(":") for pair in pairs.split()) for pairs in (_FROM_61_TO_48, _FROM_48_TO_39)]


def fold(phone: str, phone_set: PhoneSet) -> str | None:
    """A phone's name in a set of the same size or smaller. Folding drops the glottal stop, which gives None."""
    one_of("phone_set", phone_set, (61, 48, 39))
    for folding in _FOLDINGS[: (61, 48, 39).index(phone_set)]:
        phone = folding.get(phone, phone)
    return None if phone == GLOTTAL_STOP and phone_set != 61 else phone


def phones_of(phone_set: PhoneSet) -> list[str]:
    """The phones that remain after folding, in alphabetical order."""
    return sorted({folded for phone in PHONES if (folded := fold(phone, phone_set))})
