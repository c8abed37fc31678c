from __future__ import annotations

import multiprocessing
import os
import random
import time
from contextlib import suppress
from typing import Any

from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandParser, call_command
from django.db import connections

from django_distlock import (
    ConditionFailed,
    InsufficientFunds,
    InsufficientStock,
    LockTimeout,
    lock,
)
from shop.checkout import buy_now
from shop.models import Product, Voucher, Wallet

PRODUCTS = [
    ("Concert ticket", "ticket", 45),
    ("Teapot", "teapot", 24),
    ("Green tea", "cup", 6),
    ("Notebook", "notebook", 4),
    ("Sticker", "star", 0),
]
#: What each buyer keeps buying.
BUYERS = ["Concert ticket"] * 5 + ["Teapot"] * 2 + ["Green tea"]
#: The buyers stop after this many seconds, if the server has not by then.
LONGEST_RUN = 3600


def keep_buying(number: int, wanted: str, server: int) -> None:
    user, _ = User.objects.get_or_create(username=f"buyer-{number}")
    wallet = Wallet.of(user)
    product = Product.objects.filter(name=wanted).earliest("pk")
    until = time.time() + LONGEST_RUN
    while time.time() < until and os.getppid() == server:
        label = f"checkout by {user}"
        with suppress(LockTimeout), lock(f"product:{product.pk}", label=label):
            with lock("payment-provider", limit=3, label=label):
                time.sleep(random.uniform(1, 4))
            try:
                buy_now(wallet, product, 1, product.price)
            except ConditionFailed:
                product.refresh_from_db()
            except InsufficientStock:
                product.add_stock(50)
            except InsufficientFunds:
                wallet.deposit(500)


class Command(BaseCommand):
    help = "Run the shop on this machine, with a login and some buyers."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", type=int, default=8000)
        parser.add_argument("--buyers", type=int, default=len(BUYERS), help="at most 8")

    def handle(self, *args: Any, port: int, buyers: int, **options: Any) -> None:
        call_command("migrate", verbosity=0)
        if not User.objects.filter(username="admin").exists():
            User.objects.create_superuser("admin", password="admin")
        for name in "ann", "bob":
            if not User.objects.filter(username=name).exists():
                User.objects.create_user(name, password=name)
        for name, picture, price in PRODUCTS:
            if not Product.objects.filter(name=name).exists():
                Product.objects.create(name=name, picture=picture, price=price)
        Voucher.objects.get_or_create(code="WELCOME", defaults={"value": 100})
        call_command("nightly", stdout=self.stdout)
        if not Product.objects.filter(name="Signed guitar").exists():
            Product.objects.create(
                name="Signed guitar", picture="guitar", price=80, stock=1
            )
        connections.close_all()
        fork = multiprocessing.get_context("fork")
        for number, wanted in enumerate(BUYERS[:buyers], 1):
            fork.Process(
                target=keep_buying, args=(number, wanted, os.getpid()), daemon=True
            ).start()
        self.stdout.write(
            f"The shop is at http://127.0.0.1:{port}/, and its locks are at"
            f" http://127.0.0.1:{port}/admin/django_distlock/lock/.\n"
            "Log in as admin, with the password admin, or shop as ann or bob."
        )
        call_command("runserver", f"127.0.0.1:{port}", use_reloader=False)
