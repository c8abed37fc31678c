import hmac
import json
from datetime import timedelta
from io import StringIO
from unittest import mock
from uuid import uuid4

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import TestCase, override_settings
from django.utils import timezone

from django_distlock import testing
from django_distlock.models import Reservation
from shop.models import Charge, Line, Payment, Product, Voucher, Wallet


@override_settings(BANK_DELAY=0)
class ShopTestCase(TestCase):
    def setUp(self):
        user = User.objects.create(username="ann")
        self.wallet = Wallet.objects.create(owner=user, balance=10)
        self.tea = Product.objects.create(name="Tea", price=4, stock=5)
        self.client.force_login(user)

    def assert_left(self, stock, balance):
        self.wallet.refresh_from_db()
        found = Product.objects.get(name="Tea").stock, self.wallet.balance
        self.assertEqual(found, (stock, balance))
        call_command("distlock_audit", stdout=StringIO())

    def send(self, url, **form):
        """Post a form, and return what the shop then says."""
        form["idempotency_key"] = uuid4().hex
        page = self.client.post(url, form, follow=True)
        return " ".join(map(str, page.context["messages"]))


class CheckoutTests(ShopTestCase):
    def add(self, quantity=1, product=None):
        return self.send("/cart/", product=(product or self.tea).pk, quantity=quantity)

    def set(self, quantity, product=None):
        pk = (product or self.tea).pk
        return self.send("/cart/quantity/", product=pk, quantity=quantity)

    def seen(self):
        return self.client.get("/").context["seen"]

    def pay(self, method, seen=None):
        return self.send("/checkout/", seen=seen or self.seen(), method=method)

    def ask(self):
        return self.send(f"/payments/{Payment.objects.earliest('pk').pk}/ask/")

    def test_a_payment_is_split_with_a_fee(self):
        self.add(2)
        self.assert_left(stock=3, balance=10)
        self.assertIn("paid 8.00", self.pay("wallet"))
        self.assert_left(stock=3, balance=2)
        shares = [str(Wallet.of_the(role).balance) for role in ("seller", "platform")]
        self.assertEqual(shares, ["7.20", "0.80"])
        self.assertEqual(Reservation.objects.get().state, "confirmed")

    def test_one_reservation_follows_every_edit(self):
        pot = Product.objects.create(name="Pot", stock=1)
        self.add()
        self.add()
        self.add(product=pot)
        self.set(4)
        self.assertIn("1 short of Tea", self.set(6))
        self.assertEqual(Reservation.objects.get().amounts, {self.tea.pk: 4, pot.pk: 1})
        self.set(0)
        self.set(0, pot)
        self.assertFalse(Line.objects.exists())
        self.assert_left(stock=5, balance=10)
        self.add()
        self.assertEqual(Reservation.objects.get().amounts, {self.tea.pk: 1})

    def test_a_refused_payment_leaves_the_cart_as_it_was(self):
        self.add(3)
        self.assertIn("2.00 short", self.pay("wallet"))
        self.assertContains(self.client.get("/"), '"wallet" selected')
        self.assertIn("declined", self.pay("declined"))
        self.assertEqual(Line.objects.get().quantity, 3)
        self.assertIsNotNone(Reservation.objects.get(state="held").expires)
        self.set(0)
        self.assert_left(stock=5, balance=10)

    def test_a_payment_with_no_answer_keeps_its_goods_until_the_bank_is_asked(self):
        for _ in range(2):
            self.add()
            self.assertIn("not answered", self.pay("silent"))
        self.assertEqual(Reservation.objects.filter(expires=None).count(), 2)
        for _ in range(2):
            self.assertIn("paid 4.00", self.ask())
        Payment.objects.update(started=timezone.now() - timedelta(hours=1))
        call_command("nightly", stdout=StringIO())
        self.assertEqual(Wallet.of_the("bank").balance, -8)
        self.assert_left(stock=103, balance=10)

    def test_a_charge_that_is_on_its_way_is_not_called_declined(self):
        self.add()
        with mock.patch("shop.bank.charge", side_effect=TimeoutError):
            self.pay("good")
        self.assertIn("not answered", self.ask())
        self.add(2)
        Payment.objects.update(started=timezone.now() - timedelta(hours=1))
        call_command("nightly", stdout=StringIO())
        self.assertIn("not charged", self.ask())
        self.assertNotContains(self.client.get("/"), "was declined")
        self.assert_left(stock=103, balance=10)  # Only her new cart is reserved.

    def test_a_pending_payment_stays_in_sight(self):
        self.add()
        self.pay("silent")
        self.add()
        for _ in range(6):
            self.pay("declined")
        self.assertContains(self.client.get("/"), "Ask again")

    def test_goods_that_staff_cancel_during_a_payment_are_refunded(self):
        self.add()
        self.pay("silent")
        Reservation.objects.get().cancel()
        for _ in range(2):
            self.assertIn("refunded 4.00", self.ask())
        self.assertNotContains(self.client.get("/"), "was declined")
        self.assertEqual(Charge.objects.get().outcome, "refunded")
        self.assertFalse(Line.objects.exists())
        self.assert_left(stock=5, balance=10)

    def test_an_expired_cart_is_paid_for_only_if_its_goods_are_still_there(self):
        self.add(5)
        self.assertIn("no more of Tea", self.add())
        Reservation.objects.update(expires=timezone.now())
        self.assertContains(self.client.get("/"), "5 left")
        self.tea.take_stock(3)
        self.assertIn("3 short of Tea", self.pay("good"))
        self.assertFalse(Charge.objects.exists())
        self.assertIn("updated", self.set(3))
        self.set(2)
        Reservation.objects.filter(state="held").update(expires=timezone.now())
        self.assertIn("paid 8.00", self.pay("good"))
        self.assertEqual(self.tea.available_stock(), 0)

    def test_she_pays_only_the_prices_and_the_goods_that_she_saw(self):
        self.add()
        seen = self.seen()
        Product.objects.update(price=5)
        self.assertIn("has changed", self.pay("wallet", seen))
        seen = self.seen()
        self.add()
        self.assertIn("has changed", self.pay("wallet", seen))
        self.set(1)
        self.assertIn("paid 5.00", self.pay("wallet", seen))
        self.assertIn("has changed", self.pay("wallet", seen))
        self.assert_left(stock=4, balance=5)

    def test_a_cart_is_its_owners_alone(self):
        self.add()
        seen = self.seen()
        self.client.force_login(User.objects.create(username="bob"))
        self.assertIn("has changed", self.pay("good", seen))
        self.set(0)
        self.assert_left(stock=4, balance=10)

    def test_a_product_may_be_free(self):
        Product.objects.update(price=0)
        self.add()
        self.assertIn("paid 0.00", self.pay("wallet"))
        self.assert_left(stock=4, balance=10)

    def test_a_product_can_be_deleted_from_under_a_cart_and_a_payment(self):
        pot = Product.objects.create(name="Pot", stock=2)
        self.add(product=pot)
        self.pay("silent")
        self.add(product=pot)
        self.add()
        User.objects.update(is_staff=True, is_superuser=True)
        self.client.post(f"/admin/shop/product/{pot.pk}/delete/", {"post": "yes"})
        self.assertContains(self.client.get("/"), "1 \N{MULTIPLICATION SIGN} Pot", 1)
        self.assertIn("paid 4.00", self.pay("wallet"))
        self.assertIn("paid 1.00", self.ask())

    def test_signing_in_after_a_form_was_sent_leads_to_the_shop(self):
        User.objects.create_user("bob", password="secret")
        for url in "/cart/", "/cart/quantity/", "/checkout/", "/redeem/":
            self.assertRedirects(self.client.get(url), "/")
        self.client.logout()
        login = self.client.post("/cart/").url
        answer = self.client.post(login, {"username": "bob", "password": "secret"})
        self.assertRedirects(answer, "/")

    def test_the_api_takes_the_stock_and_the_money_or_neither(self):
        statuses = [
            self.client.post(
                "/api/checkout/",
                {"product": self.tea.pk, "quantity": quantity, "price": price},
                "application/json",
                headers={"Idempotency-Key": f"{quantity}-{price}"},
            ).status_code
            for quantity, price in [(3, 4), (1, 3), (0, 4), (1, 4), (1, 4)]
        ]
        self.assertEqual(statuses, [409, 409, 400, 201, 201])
        self.assert_left(stock=4, balance=6)


class MoneyTests(ShopTestCase):
    def deliver(self, signature=None, **changes):
        event = {"id": "evt_1", "wallet": self.wallet.pk, "amount": "5"} | changes
        body = json.dumps(event)
        secret = settings.PAYMENT_WEBHOOK_SECRET.encode()
        signed = hmac.new(secret, body.encode(), "sha256").hexdigest()
        headers = {"Signature": signature or signed}
        url = "/webhooks/payment/"
        return self.client.post(
            url, body, "application/json", headers=headers
        ).status_code

    def test_a_payment_is_credited_once_and_a_forgery_never(self):
        self.assertEqual(self.deliver("forged"), 403)
        self.assertEqual([self.deliver(attempt=n) for n in (1, 2)], [204, 204])
        self.assertEqual([self.deliver(amount=n) for n in ("6", "1e30")], [400, 400])
        self.assert_left(stock=5, balance=15)

    def test_a_voucher_that_is_too_large_stays_unused(self):
        Voucher.objects.create(code="GIFT", value="999999.99")
        self.wallet.deposit("9999999999000")
        self.assertIn("cannot hold", self.send("/redeem/", code="gift"))
        self.assertFalse(Voucher.objects.get().redeemed)
        self.assertIn("not valid", self.send("/redeem/", code="9" * 100_000))

    def test_an_old_wallet_form_does_not_undo_a_new_limit(self):
        User.objects.update(is_staff=True, is_superuser=True)
        url = f"/admin/shop/wallet/{self.wallet.pk}/change/"
        form = {"owner": self.wallet.owner_id, "balance": 10, "version": 1}
        self.client.post(url, form | {"credit_limit": 50})
        answer = self.client.post(url, form | {"credit_limit": 0})
        self.assertContains(answer, "Someone else changed")

    def test_a_voucher_pays_once(self):
        Voucher.objects.create(code="gift", value=5)
        with testing.busy("voucher:GIFT"):
            response = self.client.post("/redeem/", {"code": " gift"})
            self.assertEqual(response.status_code, 409)
        self.assertIn("Redeemed", self.send("/redeem/", code="Gift"))
        self.assertIn("already", self.send("/redeem/", code="gift"))
        self.assertIn("not valid", self.send("/redeem/", code="\0"))
        self.assert_left(stock=5, balance=15)

    def test_an_old_voucher_form_cannot_make_it_pay_again(self):
        voucher = Voucher.objects.create(code="GIFT", value=5)
        self.send("/redeem/", code="gift")
        User.objects.update(is_staff=True, is_superuser=True)
        for version in 1, 2:
            form = {"code": "gift", "value": 6, "version": version}
            self.client.post(f"/admin/shop/voucher/{voucher.pk}/change/", form)
        self.assertEqual(Voucher.objects.get().value, 6)
        self.assertIn("already", self.send("/redeem/", code="gift"))

    def test_the_nightly_job_runs_once(self):
        for _ in range(2):
            call_command("nightly", stdout=StringIO())
        self.assert_left(stock=105, balance=10)
