from __future__ import annotations

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

import django
from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, CommandError, CommandParser

from django_distlock import LockError, lock
from shop.models import Order, Product
from shop.ways import Way, safe_ways, with_no_lock

ROW = "{:<30}{:>6}{:>10}{:>9}{:>11}"


def buy(way: Way, pk: int, barrier: Any, attempts: int) -> tuple[list[float], float]:
    """Buy until it is sold out. Return how long each try took, and the whole."""
    Product.objects.get(pk=pk)  # Connect before the race.
    barrier.wait()
    start = time.monotonic()
    waits = []
    for _ in range(attempts):
        asked = time.monotonic()
        sold = way(pk)
        waits.append(time.monotonic() - asked)
        if not sold:
            break
    return waits, time.monotonic() - start


class Command(BaseCommand):
    help = "Let many processes buy the last items: first with no lock, then with one."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--backend", default="default", help="a DISTLOCK alias")
        parser.add_argument("--buyers", type=int, default=8, help="processes")
        parser.add_argument("--stock", type=int, default=50, help="items to sell")

    def handle(
        self, *args: Any, backend: str, buyers: int, stock: int, **options: Any
    ) -> None:
        if not (1 <= buyers <= 64 and 1 <= stock <= 100_000):
            raise CommandError("Use 1 to 64 buyers, and 1 to 100000 items.")
        try:
            lock("race", backend=backend).acquire().release()
        except (ImproperlyConfigured, LockError) as error:
            raise CommandError(f"{error} See config/settings.py.") from error
        self.stdout.write(f"{buyers} processes race for the last {stock} items.\n\n")
        self.stdout.write(ROW.format("", "sold", "oversold", "sales/s", "p99 wait"))
        context = multiprocessing.get_context("spawn")
        with (
            ProcessPoolExecutor(buyers, context, django.setup) as pool,
            context.Manager() as manager,
        ):
            self.barrier = manager.Barrier(buyers, timeout=120)
            self.race(pool, "no lock", with_no_lock, buyers, stock)
            failed = [
                title
                for title, way in safe_ways(backend).items()
                if self.race(pool, title, way, buyers, stock)
            ]
        if failed:
            raise CommandError(f"Oversold under a lock: {', '.join(failed)}.")

    def race(
        self, pool: ProcessPoolExecutor, title: str, way: Way, buyers: int, stock: int
    ) -> int:
        """Print one row, and return how many were oversold."""
        product = Product.objects.create(name=f"Race: {title}", stock=stock)
        orders = Order.objects.filter(product=product)
        try:
            runs = [
                pool.submit(buy, way, product.pk, self.barrier, 2 * stock + 10)
                for _ in range(buyers)
            ]
            while wait(runs, timeout=0.1).not_done:
                if self.stdout.isatty():
                    self.stdout.write(f"{title:<30}{orders.count():>6}", ending="\r")
            results, sold = [run.result() for run in runs], orders.count()
        finally:
            orders.delete()
            Product.objects.filter(pk=product.pk).delete()
        waits = sorted(seconds for tries, _ in results for seconds in tries)
        rate = sold / max(seconds for _, seconds in results)
        oversold, p99 = max(0, sold - stock), waits[len(waits) * 99 // 100] * 1000
        colour = self.style.ERROR if oversold else self.style.SUCCESS
        self.stdout.write(
            colour(ROW.format(title, sold, oversold, round(rate), f"{p99:.0f} ms"))
        )
        return oversold
