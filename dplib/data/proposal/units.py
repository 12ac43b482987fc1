"""Find the column of who is protected. If there may be one, the user is asked."""

from dplib.data.io.column_profile import Column
from dplib.data.io.numbers import is_named_for_rows
from dplib.data.proposal.draft import Draft
from dplib.params.fields import fold

NOBODY = "none"


def find_unit(draft: Draft, columns: list[Column], suspects: list[Column]) -> Column | None:
    """Set `unit`, and return its column. `suspects` could be ids, whatever their names."""
    people = [each for each in columns if each.may_name_a_person]
    named = [each for each in columns if each.is_named_as_id]
    names = [*dict.fromkeys(each.name for each in (*people, *named, *suspects))]
    sole = people if len(people) == 1 else named if len(names) == 1 else []
    if "unit" in draft.given:
        # The other names are not offered, since a header may be a list of ids.
        given = [each.name for each in columns if fold(each.name) == fold(str(draft.given["unit"]))]
        question = "The file has no such column for --unit."
        name = draft.choose("unit", question, [*given, *names, NOBODY])
    elif len(sole) == 1 and sole[0].counts_rows:
        question = (
            f"{sole[0].name!r} runs from 1 to the number of rows. Does each person keep their "
            f"number in every export? If it only numbers the rows, choose {NOBODY}: a single "
            "record is then protected."
        )
        name = draft.choose("unit", question, [*names, NOBODY])
    elif len(sole) == 1 and sole[0].is_named_as_id and not sole[0].fractions:
        name = sole[0].name
        draft.guess("unit", name, "who is protected: its name says that it holds ids")
        if draft.payer and sole[0] is not max(columns, key=_rank_by_name):
            draft.doubt("unit")  # a likelier name was passed over for its cells
        if others := ", ".join(repr(each) for each in names if each != name):
            draft.warnings.append(
                f"{name!r} is protected. If the people at risk are those of {others}, name that "
                "column in `unit`."
            )
    elif names:
        question = (
            "Which column names who is protected? If one person has several ids in a column, take "
            f"the column of people. With {NOBODY}, only a single record or day is protected."
        )
        name = draft.choose("unit", question, [*names, NOBODY])
    else:
        name = NOBODY
    found = next((each for each in columns if each.name == name), None)
    if found is None:
        draft.dataset.pop("unit", None)
    return found


def _rank_by_name(column: Column) -> tuple[bool, ...]:
    is_for_people = column.has_name_of_people and column.words != "unit"  # which may be kWh
    is_for_ids = column.has_name_of_ids and not is_named_for_rows(column.name)
    return is_for_people, is_for_ids, column.has_name_of_people


def warn_of_no_unit(draft: Draft, record: str, remedy: str = "name their column in `unit`") -> None:
    draft.warnings.append(
        f"No column names people, so the guarantee is for one {record}. If one person has "
        f"several, it does not cover that person: {remedy}."
    )
