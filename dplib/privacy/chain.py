"""The statement for weights that were trained more than once.

Epsilons add, and so do deltas. Accounting all the steps together would give less, but holds only
if each training's noise and steps were fixed before the first, and whoever trains again has seen
the earlier result. Adding holds however they were chosen (Rogers et al. 2016).
"""

from collections.abc import Collection, Sequence

from dplib.errors import InputError
from dplib.privacy.delta import is_too_large
from dplib.privacy.statement import OTHER_PEOPLE, PUBLIC_START, Price, Statement, exact_sum


def chained(last: Statement, earlier: Sequence[Statement], unrelated: Collection[str]) -> Statement:
    """`last`, with the cost of the `earlier` trainings that its weights carry, each taken alone.

    Public data costs nothing, and nor do the trainings of other people, whose ids are `unrelated`.
    """
    unrelated = {unrelated} if isinstance(unrelated, str) else {*unrelated}
    if unknown := unrelated - {each.id for each in earlier}:
        raise InputError(
            f"`unrelated` names {min(map(str, unknown))!r}, which is not the id of a training of "
            f"these weights; theirs are {[each.id for each in earlier]}"
        )
    free = [each for each in earlier if each.public_data or each.id in unrelated]
    paid = [each for each in earlier if each not in free]
    if others := [each for each in paid if _protected(each) != _protected(last)]:
        raise InputError(
            f"these weights were trained to protect one {others[0].unit!r}, and what that cost one "
            f"{last.unit!r} is unknown; build a new model. If the two are the same, pass the same "
            "`unit_name`; if nobody in that data is in this, pass "
            f"`unrelated={[each.id for each in others]}`"
        )

    # What an earlier training did not cover, its weights still do not.
    inherited = [caveat for each in paid for caveat in each.not_covered]
    caveats = [c for c in (*last.not_covered, *inherited) if c != OTHER_PEOPLE]
    caveats += [PUBLIC_START if each.public_data else OTHER_PEOPLE for each in free]
    whole = {"not_covered": tuple(dict.fromkeys(caveats)), "unrelated": tuple(free)}
    if not paid:
        return last.model_copy(update=whole)
    epsilon = exact_sum([each.epsilon for each in (*paid, last)])
    delta = exact_sum([each.delta for each in (*paid, last)])
    if is_too_large(delta, last.population):
        raise InputError(
            f"with the earlier trainings of these weights, delta would come to {delta:g}, which is "
            "1 / population or more; lower `delta`, or build a new model"
        )
    own = Price(epsilon=last.epsilon, delta=last.delta)
    totals = {"epsilon": epsilon, "delta": delta, "own": own, "ancestors": tuple(paid)}
    return last.model_copy(update=whole | totals)


def _protected(statement: Statement) -> tuple[str, str]:
    return statement.unit, statement.adjacency
