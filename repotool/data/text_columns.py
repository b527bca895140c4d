"""The titles that data sets give to texts and labels, where a pipeline says `text` and `text_pair`."""

from collections.abc import Iterable

TEXT, PAIR = "text", "text_pair"
_FIRST = (
    "query",
    "question",
    "premise",
    "anchor",
    "sentence1",
    "sentence_1",
    "sentence_a",
    "text1",
    "text_1",
    "text_a",
)
_EITHER = (TEXT, "texts", "sentence", "sentences", "review", "content", "comment", "tweet", "message", "body")
_SECOND = (
    PAIR, "passage", "passages", "document", "documents", "doc", "answer", "context", "hypothesis", "positive",
    "response", "sentence2", "sentence_2", "sentence_b", "text2", "text_2", "text_b",
)  # fmt: skip
_LABELS = ("label", "labels", "target", "relevance", "relevant")


def folded(name: str) -> str:
    return "_".join(name.casefold().split())


def is_text_title(title: str) -> bool:
    return folded(title) in (*_FIRST, *_EITHER, *_SECOND)


def label_title(titles: Iterable[str]) -> str | None:
    by_word = {folded(title): title for title in titles}
    return next((by_word[word] for word in _LABELS if word in by_word), None)


def text_aliases(titles: Iterable[str], takes_pairs: bool, needs_pairs: bool) -> dict[str, str]:
    """The input for each title, in its folded form. Empty where there is a choice."""
    words = list(map(folded, titles))
    first, either, second = ([word for word in words if word in kind] for kind in (_FIRST, _EITHER, _SECOND))
    if not needs_pairs and either:  # Beside a review, `answer` or `positive` is no second text.
        first, second, takes_pairs = (
            [],
            [word for word in second if word == PAIR and takes_pairs],
            takes_pairs and PAIR in words,
        )
    if TEXT in words and (PAIR in words or not takes_pairs):
        return {}
    found = [*first, *either, *second]
    if len(found) == 1 and found != [PAIR]:
        return {found[0]: TEXT}
    is_pair = takes_pairs and len(found) == 2 and max(map(len, (first, either, second))) == 1
    return dict(zip(found, (TEXT, PAIR), strict=True)) if is_pair else {}
