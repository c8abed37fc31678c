from datetime import timedelta
from typing import Any

from django.core.management import BaseCommand
from django.utils import timezone

from django_distlock import once
from shop import bank
from shop.checkout import hear_from_the_bank
from shop.models import Payment, Product

DELIVERY = 100


@once("restock", per=timedelta(days=1))
def restock() -> int:
    products = list(Product.objects.all())
    Product.add_stock_many(dict.fromkeys(products, DELIVERY), note="Delivery")
    return len(products)


class Command(BaseCommand):
    help = "Restock once a night, and settle lost payments. For every host's crontab."

    def handle(self, *args: Any, **options: Any) -> None:
        # Any number of hosts may do this at once: a payment is settled only once.
        stale = Payment.objects.filter(
            started__lt=timezone.now() - timedelta(minutes=5)
        )
        for payment in stale.filter(state=Payment.State.PENDING):
            hear_from_the_bank(payment, bank.give_up(payment.reference))
        count = restock()
        self.stdout.write(
            "Already done." if count is None else f"Restocked {count} products."
        )
