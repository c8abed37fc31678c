from datetime import timedelta
from typing import Any

from django.core.management import BaseCommand

from django_distlock import once
from shop.models import Product

DELIVERY = 100


@once("restock", per=timedelta(days=1))
def restock() -> int:
    products = list(Product.objects.all())
    for product in products:
        product.add_stock(DELIVERY)
    return len(products)


class Command(BaseCommand):
    help = "Restock. Put it in every host's crontab: it runs once a night."

    def handle(self, *args: Any, **options: Any) -> None:
        count = restock()
        self.stdout.write(
            "Already done." if count is None else f"Restocked {count} products."
        )
