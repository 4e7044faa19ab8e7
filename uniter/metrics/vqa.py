"""The official VQA accuracy (2021 revision), and the soft targets that go with it."""

import re
from collections.abc import Sequence

PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
ARTICLES = {"a", "an", "the"}
NUMBER_WORDS = "zero one two three four five six seven eight nine ten".split()
NUMBERS = {"none": "0"} | {word: str(number) for number, word in enumerate(NUMBER_WORDS)}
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


def vqa_accuracy(prediction: str, answers: Sequence[str]) -> float:
    """From 0 to 1, for one prediction and the answers that people gave, officially ten.

    The official scorer compares exactly when all ten agree. With fewer than four answers, where it
    is not defined, this is the share of them that match after normalising.
    """
    prediction, *answers = (re.sub(r"[\n\t]", " ", text).strip() for text in (prediction, *answers))
    if len(set(answers)) > 1 or len(answers) < 4:
        prediction, *answers = map(normalise_answer, (prediction, *answers))
    return vote_score(answers.count(prediction), len(answers))


def vote_score(votes: int, total: int) -> float:
    """The mean of min(1, votes / 3) as each answer in turn is left out: 0.3, 0.6, 0.9, 1 of ten."""
    if total < 4:
        return votes / total
    return (votes * min(votes - 1, 3) + (total - votes) * min(votes, 3)) / (3 * total)


def normalise_answer(answer: str) -> str:
    has_thousands = re.search(r"\d,\d", answer)
    plain = answer
    for mark in PUNCTUATION:
        if mark in answer:
            vanishes = has_thousands or f"{mark} " in answer or f" {mark}" in answer
            plain = plain.replace(mark, "" if vanishes else " ")
    words = (NUMBERS.get(word, word) for word in re.sub(r"\.(?!\d)", "", plain).lower().split())
    return " ".join(CONTRACTIONS.get(word, word) for word in words if word not in ARTICLES)
