"""Made-up texts, on which a head is centred and scaled when there are no public records."""

from dplib.workloads.classification.text.template import Texts

_SENTENCES = (
    "The train to the coast leaves at ten past six.",
    "what a waste of an evening",
    "Patient reports a dull pain in the lower back, worse on standing.",
    "Could you send me last month's invoice again?",
    "Absolutely wonderful!",
    "The committee postponed its vote after three hours of debate over the new harbour tax.",
    "pump 4 leaking, pressure low, needs a seal",
    "I have been on hold for forty minutes and nobody has answered.",
    "Copper conducts heat better than steel does.",
    "She laughed until the tea went cold.",
    "Who built the first bridge across the river?",
    "No change since the last visit.",
    "Shares fell by 3% on Tuesday, as the company warned of weaker demand in its largest market.",
    "thanks, that fixed it",
    "The plot is thin, but the two leads are so charming that it hardly matters.",
    "Do not open the valve while the boiler is running.",
    "A boy in a red coat is feeding ducks by a frozen pond.",
    "Error 502: the server did not respond in time.",
    "We are sorry to say that your application was not successful.",
    "slow, dull and far too long",
    "The tenant shall give the landlord two months' notice in writing.",
    "Heavy rain is expected in the north, with clear skies later in the week.",
    "Are you coming tonight or not",
    "Blood pressure 128/82, pulse regular, lungs clear.",
    "The home side scored twice in the last five minutes and won the cup.",
    "Stir in the flour, then bake until golden.",
    "It was the kindest thing that anyone had done for him in years, and he never forgot it.",
    "The meter was replaced in March 2019.",
    "Not bad, though I would not buy it again.",
    "In the twelfth century the town grew rich on wool and salt.",
    "URGENT: smoke in the basement, please call back at once",
    "The results suggest that sleep improves recall, although the sample was small.",
    "a warm and clever little film",
    "Why does my battery drain overnight?",
    "Nobody was hurt.",
    "Our office is closed on public holidays; messages are read on the next working day.",
)


def example_records(columns: int) -> list[Texts]:
    """Return made-up records with that many input columns."""
    count = len(_SENTENCES)
    return [
        tuple(_SENTENCES[(first + 7 * column) % count] for column in range(columns))
        for first in range(count)
    ]
