"""Propose a data set of texts: what the model reads, and what it predicts or writes."""

from dplib.data.proposal.draft import Claim, Draft, Proposer
from dplib.data.proposal.preview import Column
from dplib.data.proposal.roles import RecordFile, find_label, last_label, record_votes, set_classes

_TARGETS = {"ref", "reference", "target", "summary", "output", "answer", "response", "reply"}
_TARGETS |= {"completion", "translation", "note", "text"}
_NUMBERS_OF_A_TABLE = 3


class TextProposer(Proposer):
    dataset_name = "texts"

    def claim_columns(self, draft: Draft, columns: list[Column]) -> Claim | None:
        if not draft.given.keys() & {"input", "target"}:
            if not any(each.is_prose for each in columns):
                return None
            if sum(each.is_measure for each in columns) >= _NUMBERS_OF_A_TABLE:
                question = (
                    "The file has both sentences and numbers. Which is the model to learn from?"
                )
                return Claim(2, question, is_question=True)
        return Claim(2, "a column holds sentences")

    def propose(self, draft: Draft) -> None:
        file = RecordFile(draft)
        if label := _find_texts(draft, file.spare):
            set_classes(draft, label.cells, file.unit)
        if not draft.payer:
            draft.size(draft.trial()["units"], file.who)
            return
        file.doubt_roles(_find_texts)
        votes, _ = record_votes(draft, file.owners, label)
        votes.settle_classes()
        file.settle_population(votes)
        if file.is_keyed:  # so one record may have decided the order of the names
            read = draft.guess("input", sorted(draft.get("input")), draft.dataset["input"].reason)
            if label:
                file.doubt_keyed_label(label, [read] if isinstance(read, str) else read)
        draft.check()


PROPOSER = TextProposer()


def _find_texts(draft: Draft, columns: list[Column]) -> Column | None:
    """Set `input`, and `label` or `target`. Returns the column of any label."""
    label = None
    texts = [each for each in columns if _is_text(each)]
    targets = [each for each in texts if each.words in _TARGETS]
    has_label = "label" in draft.given or any(each.is_named_as_label for each in columns)
    if "target" in draft.given:
        names = [each.name for each in columns]
        answer = draft.choose("target", "The file has no such column for --target.", names)
    elif not has_label and len(texts) > 1 and len(targets) == 1:
        answer = draft.guess("target", targets[0].name, "the text to write, by its name")
    elif not has_label and len(texts) > 1 and not last_label(columns):
        question = "Which column holds the text that the model is to write?"
        answer = draft.choose("target", question, [each.name for each in texts])
    else:
        label = find_label(draft, columns)
        answer = label.name
    inputs = [each.name for each in texts if each.name != answer]
    if 0 < len(inputs) <= 2:
        draft.guess("input", inputs, "what the model reads: the columns of sentences")
    elif "input" not in draft.given:
        others = inputs or [each.name for each in columns if each.name != answer]
        question = "Which column is the model to read? For several: --set 'input=[a, b]'"
        draft.choose("input", question, others)
    return label


def _is_text(column: Column) -> bool:
    is_other = column.is_named_as_id or column.is_typed or column.is_category
    is_usual = 2 * len(column.filled) > len(column.cells) and "address" not in column.words
    return column.is_prose or (column.length >= 2.5 and is_usual and not is_other)
