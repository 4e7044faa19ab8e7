"""Which spellings of a label or an answer in a user's own table mean the same.

Each function gives a key that such spellings share. Signs and punctuation stay, as "B+" is not "B-"
and "-5" is not "5".
"""

import re
import unicodedata

from uniter.metrics.vqa import ARTICLES, NUMBER_WORDS

_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2212",  # curly quotes, hyphens and the minus sign
    "''\"\"----",
    "\u00ad\u200b\u200e\u200f\u2060\ufe0f\ufeff",  # invisible, as the soft hyphen is
)
_DIGITS = {word: str(number) for number, word in enumerate(NUMBER_WORDS)}
_SHORT_WORDS = {"no", "ok"}  # too common as labels to be taken for symbols
# Before these, "A" is a grade, a blood group or a note, and no article.
_AFTER_A_LETTER = set("and or to plus minus positive negative major minor flat sharp".split())


def label_key(label: str) -> str:
    """Ignore Unicode forms, spacing, letter case, and the ".0" that pandas adds to an integer.

    A label of one or two letters keeps its case, as in the genotypes "AA" and "Aa".
    """
    text = " ".join(label.translate(_FULL_WIDTH | _TYPOGRAPHY).split())
    text = unicodedata.normalize("NFC", text)
    if sum(map(str.isalpha, text)) > 2 or text.lower() in _SHORT_WORDS:
        text = _without_case(text)
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def answer_key(answer: str) -> str:
    """Ignore what `label_key` does, and the habits of people who type an answer.

    Those are a final full stop, a leading article, a small number as a word, and a decimal's
    trailing zeros.
    """
    text = re.sub(r"(?<=[^.])\.$", "", _without_case(label_key(answer))).rstrip()
    text = re.sub(r"^(-?\d+)(?:(\.\d*[1-9])0+|\.0{1,2})$", r"\1\2", text)  # 1.000 may be a thousand
    first, _, rest = text.partition(" ")
    noun = rest.partition(" ")[0]
    if first in ARTICLES and re.match(r"[^\W\d]{2}", noun) and noun not in _AFTER_A_LETTER:
        text = rest
    return _DIGITS.get(text, text)


def _without_case(text: str) -> str:
    """Lower the case, unless the text is a symbol such as "mW", which is not "MW"."""
    if sum(map(str.isalpha, text)) <= 3 and re.search(r"\b\d*[a-z][A-Z]", text):
        return text
    return unicodedata.normalize("NFC", text.lower())
