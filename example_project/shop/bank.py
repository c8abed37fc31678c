"""A pretend bank, which is slow, and may decline a card or fail to answer."""

from __future__ import annotations

import time

from django.conf import settings

from shop.models import Charge, Payment

State = Payment.State

CARDS = {
    "good": "A card that works",
    "declined": "A card that is declined",
    "silent": "A card whose bank does not answer",
}


def charge(card: str, reference: str) -> str:
    """Return what became of the charge, or raise ``TimeoutError``."""
    time.sleep(settings.BANK_DELAY)
    declined = card == "declined"
    decided = _decide(reference, State.DECLINED if declined else State.PAID)
    if card == "silent":
        raise TimeoutError("The card was charged, but the shop cannot know that.")
    return decided


def outcome(reference: str) -> str:
    """Return what became of a charge. One that is still on its way is pending."""
    known = Charge.objects.filter(reference=reference).first()
    return str(known.outcome if known else State.PENDING)


def give_up(reference: str) -> str:
    """Return what became of a charge. One that has not arrived by now never will."""
    return _decide(reference, State.VOID)


def refund(reference: str) -> None:
    Charge.objects.filter(reference=reference).update(outcome=State.REFUNDED)


def _decide(reference: str, outcome: str) -> str:
    known, _ = Charge.objects.get_or_create({"outcome": outcome}, reference=reference)
    return str(known.outcome)
