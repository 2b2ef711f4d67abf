"""The facts of the standard TIMIT protocol: speakers, split sizes and phone sets."""

from collections.abc import Sequence
from typing import Literal

from batchwell.arguments import one_of

PhoneSet = Literal[61, 48, 39]

# The core test set of the corpus's own documentation, and the development set that Kaldi made the convention.
_CORE_TEST_SPEAKERS = """
    fdhc0 felc0 fjlm0 fmgd0 fmld0 fnlp0 fpas0 fpkt0 mbpm0 mcmj0 mdab0 mgrt0 mjdh0 mjln0 mjmp0 mklt0 mlll0 mlnt0
    mnjm0 mpam0 mtas1 mtls0 mwbt0 mwew0
"""
_DEV_SPEAKERS = """
    fadg0 faks0 fcal1 fcmh0 fdac1 fdms0 fdrw0 fedw0 fgjd0 fjem0 fjmg0 fjsj0 fkms0 fmah0 fmml0 fnmr0 frew0 fsem0
    majc0 mbdg0 mbns0 mbwm0 mcsh0 mdlf0 mdls0 mdvc0 mers0 mgjf0 mglb0 mgwt0 mjar0 mjfc0 mjsw0 mmdb1 mmdm2 mmjr0
    mmwh0 mpdf0 mrcs0 mreb0 mrjm4 mrjr0 mroa0 mrtk0 mrws1 mtaa0 mtdt0 mteb0 mthc0 mwjg0
"""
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

CORE_TEST_SPEAKERS = tuple(_CORE_TEST_SPEAKERS.split())
DEV_SPEAKERS = tuple(_DEV_SPEAKERS.split())
PHONES = tuple(_PHONES.split())
NUM_SPEAKERS = {"train": 462, "val": 50, "core": 24, "complete": 168}
SA_SENTENCES = ("sa1", "sa2")  # every speaker reads these two, beside eight others
GLOTTAL_STOP = "q"

_FOLDINGS = [dict(pair.split(":") for pair in pairs.split()) for pairs in (_FROM_61_TO_48, _FROM_48_TO_39)]


def fold(phone: str, phone_set: PhoneSet) -> str | None:
    """A phone's name in a set of the same size or smaller. Folding drops the glottal stop, which gives None."""
    one_of("phone_set", phone_set, (61, 48, 39))
    for folding in _FOLDINGS[: (61, 48, 39).index(phone_set)]:
        phone = folding.get(phone, phone)
    return None if phone == GLOTTAL_STOP and phone_set != 61 else phone


def phones_of(phone_set: PhoneSet, phones: Sequence[str] = PHONES) -> list[str]:
    """The phones that remain after folding, in alphabetical order."""
    return sorted({folded for phone in phones if (folded := fold(phone, phone_set))})
