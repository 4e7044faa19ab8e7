"""When two answers count as the same.

`vqa_accuracy` and `normalise_answer` follow the official VQA scorer (2021 revision). `label_key`
and `answer_key` are for a user's own table. They keep signs and punctuation, since "B+" is not "B-"
and "-5" is not "5".
"""

import re
import unicodedata
from collections.abc import Sequence

PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
ARTICLES = {"a", "an", "the"}
NUMBER_WORDS = "zero one two three four five six seven eight nine ten".split()
DIGITS = {word: str(number) for number, word in enumerate(NUMBER_WORDS)}
VQA_DIGITS = DIGITS | {"none": "0"}
# The scorer restores one missing apostrophe in each of these, and in no other word.
CONTRACTED = """
'ow's'at 'twas ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't
hadn't've hasn't haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am
might've mightn't mightn't've must've mustn't needn't not've o'clock oughtn't shan't she'd've
should've shouldn't shouldn't've somebody'd somebody'd've somebody'll somebody's someone'd
someone'd've someone'll someone's something'd something'd've something'll that's there'd there'd've
there're there's they'd they'd've they'll they're they've wasn't we'd've we've weren't what'll
what're what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll
why're why's won't would've wouldn't wouldn't've y'all y'all'd've y'all'll you'd you'd've you'll
you're you've
"""
CONTRACTIONS = {
    word[:i] + word[i + 1 :]: word
    for word in CONTRACTED.split()
    for i, letter in enumerate(word)
    if letter == "'"
}


FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2212",  # curly quotes, hyphens and the minus sign
    "''\"\"----",
    "\u00ad\u200b\u200e\u200f\u2060\ufe0f\ufeff",  # invisible, as the soft hyphen is
)
SHORT_WORDS = {"no", "ok"}  # too common as labels to be taken for symbols
# Before these, "A" is a grade, a blood group or a note, and no article.
AFTER_A_LETTER = set("and or to plus minus positive negative major minor flat sharp".split())


def vqa_accuracy(prediction: str, answers: Sequence[str]) -> float:
    """Score a prediction from 0 to 1 against the answers that people gave, officially ten.

    The official scorer compares exactly when all ten agree. With fewer than four answers, where it
    is not defined, this is the share of them that match after normalising.
    """
    prediction, *answers = (re.sub(r"[\n\t]", " ", text).strip() for text in (prediction, *answers))
    if len(set(answers)) > 1 or len(answers) < 4:
        prediction, *answers = map(normalise_answer, (prediction, *answers))
    return vote_score(answers.count(prediction), len(answers))


def vote_score(votes: int, total: int) -> float:
    """Return the soft target of an answer with `votes` of `total`: 0.3, 0.6, 0.9 or 1 of ten.

    That is the mean of min(1, votes / 3) as each of the answers in turn is left out.
    """
    if total < 4:
        return votes / total
    return (votes * min(votes - 1, 3) + (total - votes) * min(votes, 3)) / (3 * total)


def normalise_answer(answer: str) -> str:
    """Normalise case, punctuation, numbers, articles and contractions as the VQA scorer does."""
    has_thousands = re.search(r"\d,\d", answer)
    plain = answer
    for mark in PUNCTUATION:
        if mark in answer:
            vanishes = has_thousands or f"{mark} " in answer or f" {mark}" in answer
            plain = plain.replace(mark, "" if vanishes else " ")
    plain = re.sub(r"\.(?!\d)", "", plain).lower()
    words = (VQA_DIGITS.get(word, word) for word in plain.split())
    return " ".join(CONTRACTIONS.get(word, word) for word in words if word not in ARTICLES)


def label_key(label: str) -> str:
    """Return a key that the spellings of one label share.

    It ignores Unicode forms, spacing, letter case, and the ".0" that pandas adds to an integer. A
    label of one or two letters keeps its case, as in the genotypes "AA" and "Aa".
    """
    text = " ".join(label.translate(FULL_WIDTH | TYPOGRAPHY).split())
    text = unicodedata.normalize("NFC", text)
    if sum(map(str.isalpha, text)) > 2 or text.lower() in SHORT_WORDS:
        text = _without_case(text)
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def answer_key(answer: str) -> str:
    """Return a key that the spellings of one typed answer share.

    Beyond what `label_key` ignores, it ignores a final full stop, a leading article, a decimal's
    trailing zeros, and whether a small number is written as a word.
    """
    text = re.sub(r"(?<=[^.])\.$", "", _without_case(label_key(answer))).rstrip()
    text = re.sub(r"^(-?\d+)(?:(\.\d*[1-9])0+|\.0{1,2})$", r"\1\2", text)  # 1.000 may be a thousand
    first, _, rest = text.partition(" ")
    noun = rest.partition(" ")[0]
    if first in ARTICLES and re.match(r"[^\W\d]{2}", noun) and noun not in AFTER_A_LETTER:
        text = rest
    return DIGITS.get(text, text)


def _without_case(text: str) -> str:
    """Lower the case, unless the text is a symbol such as "mW", which is not "MW"."""
    if sum(map(str.isalpha, text)) <= 3 and re.search(r"\b\d*[a-z][A-Z]", text):
        return text
    return unicodedata.normalize("NFC", text.lower())
