import hmac
import json
from io import StringIO

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import TestCase

from django_distlock import testing
from shop.models import Order, Product, Voucher, Wallet


class ShopTestCase(TestCase):
    def setUp(self):
        user = User.objects.create(username="ann")
        self.wallet = Wallet.objects.create(owner=user, balance=10)
        self.tea = Product.objects.create(name="Tea", price=4, stock=5)
        self.client.force_login(user)

    def assert_left(self, stock, balance):
        found = Product.objects.get().stock, Wallet.objects.get().balance
        self.assertEqual(found, (stock, balance))


class CheckoutTests(ShopTestCase):
    def test_a_double_click_makes_one_order(self):
        self.assertContains(self.client.get("/"), "idempotency_key")
        form = {"product": self.tea.pk, "quantity": 1, "idempotency_key": "k"}
        for _ in range(2):
            self.assertRedirects(self.client.post("/checkout/", form), "/")
        self.assert_left(stock=4, balance=6)

    def test_stock_is_not_taken_without_the_money(self):
        response = self.client.post(
            "/api/checkout/",
            {"product": self.tea.pk, "quantity": 3},
            "application/json",
            headers={"Idempotency-Key": "k"},
        )
        self.assertContains(response, "2.00 short", status_code=400)
        self.assert_left(stock=5, balance=10)
        self.assertFalse(Order.objects.exists())


class MoneyTests(ShopTestCase):
    def test_a_payment_is_credited_once_and_a_forgery_never(self):
        body = json.dumps({"id": "evt_1", "wallet": self.wallet.pk, "amount": "5"})
        secret = settings.PAYMENT_WEBHOOK_SECRET.encode()
        signed = hmac.new(secret, body.encode(), "sha256").hexdigest()
        statuses = [
            self.client.post(
                "/webhooks/payment/", body, "application/json", headers={"Signature": s}
            ).status_code
            for s in ("forged", signed, signed)
        ]
        self.assertEqual(statuses, [403, 204, 204])
        self.assert_left(stock=5, balance=15)

    def test_a_voucher_pays_once(self):
        Voucher.objects.create(code="GIFT", value=5)
        with testing.busy("voucher:GIFT"):
            response = self.client.post("/redeem/", {"code": " gift"})
            self.assertEqual(response.status_code, 409)
        for _ in range(2):
            self.client.post("/redeem/", {"code": "gift"})
        self.assert_left(stock=5, balance=15)

    def test_the_nightly_job_runs_once(self):
        for _ in range(2):
            call_command("nightly", stdout=StringIO())
        self.assert_left(stock=105, balance=10)
