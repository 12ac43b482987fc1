"""Propose a data set of texts: what the model reads, and what it predicts or writes."""

from dplib.data.proposal.amounts import (
    doubt_amount,
    is_amount,
    label_range,
    warn_of_numbered_classes,
)
from dplib.data.proposal.draft import Claim, Draft, Proposer
from dplib.data.proposal.preview import Column
from dplib.data.proposal.roles import RecordFile, find_label, last_label, record_votes, set_classes
from dplib.data.proposal.votes import SchemaVotes
from dplib.data.table.propose import count_columns
from dplib.params.fields import fold

_ANSWERS = {"output", "answer", "response", "reply", "completion"}
_TARGETS = {*_ANSWERS, "ref", "reference", "target", "summary", "translation", "note", "text"}
_PROMPTS, _CONTEXTS = ("instruction", "prompt"), ("input", "context")
_NUMBERS_OF_A_TABLE = 3


class TextProposer(Proposer):
    dataset_name = "texts"

    def claim_columns(self, draft: Draft, columns: list[Column]) -> Claim | None:
        if not draft.given.keys() & {"input", "target"}:
            if not any(c.is_prose or (c.words in _PROMPTS and c.length >= 2.5) for c in columns):
                return None
            if sum(each.is_measure for each in columns) >= _NUMBERS_OF_A_TABLE:
                question = (
                    "The file has both sentences and numbers. Which is the model to learn from?"
                )
                return Claim(2, question, is_question=True)
        return Claim(2, "a column holds sentences")

    def propose(self, draft: Draft) -> None:
        file = RecordFile(draft)
        label = _find_texts(draft, file.spare)
        amount = label if label and is_amount(draft, label) else None
        if amount and "numbers" not in draft.given:
            ends = {amount.name: label_range(draft, amount, file.unit)}
            draft.fact("numbers", ends, "a round range that holds nearly all labels")
        elif label and not amount:
            set_classes(draft, label.cells, file.unit)
            warn_of_numbered_classes(draft, label)
        _warn_of_unused(draft, file.spare)
        if isinstance(read := draft.get("input"), list) and read[1:]:
            draft.guess("partial_inputs", True, "a record may leave some of its inputs empty")
        if not draft.payer:
            draft.size(draft.trial()["units"], file.who)
            return
        file.doubt_roles(_find_texts)
        votes, rows = record_votes(draft, file.owners, None if amount else label)
        if amount and "numbers" not in draft.given:
            _vote_on_range(draft, votes, amount, rows)
        votes.settle_classes()
        if label:
            doubt_amount(draft, file, label)
        file.settle_population(votes)
        if file.is_keyed:  # so one record may have decided the order of the names
            if "input" not in draft.given:
                read = sorted(read, key=lambda name: (name.lower() not in _PROMPTS, name))
                draft.guess("input", read, draft.dataset["input"].reason)
            if label:
                file.doubt_keyed_label(label, [read] if isinstance(read, str) else read)
        draft.check()


PROPOSER = TextProposer()


def _vote_on_range(draft: Draft, votes: SchemaVotes, label: Column, rows: list[int]) -> None:
    """Replace the label's exact range with the vote's. If that finds none, it stays unconfirmed."""
    question = f"column {label.name}"
    asked = {question: label}
    votes.ask(asked, lambda vote: count_columns(vote, asked, rows, draft.get("decimal")))
    if ends := (votes.answers[question] or {}).get("range"):
        draft.paid_fact("numbers", {label.name: ends}, "a range that holds most labels")


def _find_texts(draft: Draft, columns: list[Column]) -> Column | None:
    """Set `input`, and `label` or `target`. Returns the column of any label."""
    label = None
    texts = [c for c in columns if _is_text(c) or (c.words == "input" and c.distinct)]
    is_asked = "label" in draft.given or draft.given.get("workload") == "regression"
    has_label = is_asked or any(each.is_named_as_label for each in columns)
    filled = {each.words for each in columns if each.distinct}
    if filled & {*_PROMPTS} and filled & _ANSWERS:
        # An instruction's parts may be short, much alike or mostly empty. Another text may repeat
        # the answer, and a `category` only sorts the tasks.
        texts = [c for c in columns if c.words in {*_PROMPTS, *_CONTEXTS, *_ANSWERS} & filled]
        has_label = is_asked or any("label" in each.words for each in columns)
    targets = [each for each in texts if each.words in _TARGETS]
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
    inputs.sort(key=lambda name: name.lower() not in _PROMPTS)
    if 0 < len(inputs) <= 2:
        draft.guess("input", inputs, "what the model reads: the columns of sentences")
    elif "input" not in draft.given:
        others = inputs or [each.name for each in columns if each.name != answer]
        question = "Which column is the model to read? For several: --set 'input=[a, b]'"
        draft.choose("input", question, others)
    return label


def _warn_of_unused(draft: Draft, columns: list[Column]) -> None:
    read = draft.get("input")
    names = [*(read if isinstance(read, list) else [read]), draft.get("target"), draft.get("label")]
    used = {fold(str(name)) for name in names}
    texts = (c for c in columns if not c.is_time and (c.length >= 2.5 or c.has_name_of_texts))
    if unused := ", ".join(repr(c.name) for c in texts if c.distinct and fold(c.name) not in used):
        draft.warnings.append(f"Texts that are not read, unless you add them to `input`: {unused}")


def _is_text(column: Column) -> bool:
    is_other = column.is_named_as_id or column.is_typed or column.is_category
    is_usual = 2 * len(column.filled) > len(column.cells) and "address" not in column.words
    return column.is_prose or (column.length >= 2.5 and is_usual and not is_other)
