from __future__ import annotations

import hmac
import json
from collections.abc import Callable
from functools import wraps
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.db import transaction
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from django_distlock import InsufficientFunds, InsufficientStock, KeyReused
from django_distlock.decorators import idempotent, lock_view
from django_distlock.models import AvailableStock
from shop import bank, cart, checkout
from shop.models import CENT, Cart, Line, Payment, Product, Voucher, Wallet

View = Callable[..., HttpResponse]

REFUSALS = InsufficientFunds, InsufficientStock, checkout.CartChanged
METHODS = {**bank.CARDS, "wallet": "My wallet"}
#: What to tell the shopper of a payment, and how loudly.
OUTCOMES = {
    "paid": (messages.SUCCESS, "Thank you! You have paid {total}."),
    "pending": (messages.WARNING, "The bank has not answered. We keep your goods."),
    "declined": (messages.ERROR, "The card was declined."),
    "void": (messages.ERROR, "We could not reach the bank. You were not charged."),
    "refunded": (messages.ERROR, "Sorry, the goods are gone. We refunded {total}."),
}


def explain(refusal: Exception) -> str:
    if isinstance(refusal, InsufficientFunds):
        return f"Your wallet is {refusal.short_by} short."
    if isinstance(refusal, InsufficientStock):
        shortage = refusal.shortages[0]
        name = Product.objects.filter(pk=shortage.pk).first()
        if shortage.available <= 0:
            return f"Sorry, there is no more of {name}."
        return f"Sorry, we are {shortage.short_by} short of {name}."
    return "Your cart or a price has changed. Please look at it again."


def shopper_action(view: View) -> View:
    """For a form's target, which has no page to come back to after signing in."""

    @login_required(redirect_field_name=None)
    @wraps(view)
    def action(request: HttpRequest, **kwargs: Any) -> HttpResponse:
        if request.method != "POST":
            return redirect("storefront")
        return view(request, **kwargs)

    return action


class LineForm(forms.Form):
    product = forms.ModelChoiceField(Product.objects.all())
    quantity = forms.IntegerField(min_value=0, max_value=1000)


class OrderForm(LineForm):
    quantity = forms.IntegerField(min_value=1, max_value=1000)
    #: The price that the buyer saw.
    price = forms.DecimalField(max_digits=8, decimal_places=2, min_value=0)


class PayForm(forms.Form):
    #: The summary of the cart that the shopper saw.
    seen = forms.CharField()
    method = forms.ChoiceField(choices=METHODS)


@never_cache
@login_required
def storefront(request: HttpRequest) -> HttpResponse:
    wallet = Wallet.of(request.user)
    lines = Line.objects.filter(cart__wallet=wallet).select_related("product")
    payments = Payment.objects.filter(wallet=wallet).prefetch_related("orders")
    # However old a pending payment is, she must be able to ask about it.
    pending = payments.filter(state=Payment.State.PENDING)
    settled = payments.exclude(state=Payment.State.PENDING)
    context = {
        "products": Product.objects.annotate(free=AvailableStock()).order_by("pk"),
        "wallet": wallet,
        "lines": lines,
        "seen": cart.summary(lines),
        "total": sum(line.total for line in lines),
        "seconds_left": seconds_left(wallet),
        "methods": METHODS,
        "method": request.session.get("method"),
        "payments": [*pending.order_by("-pk"), *settled.order_by("-pk")[:5]],
    }
    return render(request, "shop/storefront.html", context)


def seconds_left(wallet: Wallet) -> int:
    held = Cart.objects.filter(wallet=wallet, reservation__state="held")
    expires = held.values_list("reservation__expires", flat=True).first()
    return max(0, int((expires - timezone.now()).total_seconds())) if expires else 0


@shopper_action
@idempotent(required=True)
def add_to_cart(request: HttpRequest) -> HttpResponse:
    """A double click, or a reload, adds it once."""
    return edit_cart(request, cart.add)


@shopper_action
def set_quantity(request: HttpRequest) -> HttpResponse:
    """It sets a total, so a repeat is harmless, and it needs no key."""
    return edit_cart(request, cart.set_quantity)


def edit_cart(request: HttpRequest, edit: Callable[..., None]) -> HttpResponse:
    form = LineForm(request.POST)
    if not form.is_valid():
        messages.error(request, "Please choose a product, and at most 1000 of it.")
        return redirect("storefront")
    try:
        edit(Wallet.of(request.user), **form.cleaned_data)
    except InsufficientStock as refusal:
        messages.error(request, explain(refusal))
    else:
        messages.success(request, "Your cart has been updated.")
    return redirect("storefront")


@transaction.non_atomic_requests
@shopper_action
@idempotent(required=True, atomic=False, allow_retry=True)
def pay(request: HttpRequest) -> HttpResponse:
    """The bank is slow, so no transaction may be open around this view."""
    wallet = Wallet.of(request.user)
    form = PayForm(request.POST)
    try:
        if not form.is_valid():
            raise checkout.CartChanged
        seen = form.cleaned_data["seen"]
        method = request.session["method"] = form.cleaned_data["method"]
        if method == "wallet":
            report(request, checkout.pay_from_wallet(wallet, seen))
        else:
            report(request, checkout.pay_by_card(wallet, seen, method))
    except REFUSALS as refusal:
        messages.error(request, f"{explain(refusal)} You have not been charged.")
    return redirect("storefront")


@transaction.non_atomic_requests
@shopper_action
def ask_the_bank(request: HttpRequest, pk: int) -> HttpResponse:
    payment = get_object_or_404(
        Payment, pk=pk, wallet__owner=request.user, by_card=True
    )
    checkout.hear_from_the_bank(payment, bank.outcome(payment.reference))
    report(request, payment)
    return redirect("storefront")


def report(request: HttpRequest, payment: Payment) -> None:
    level, text = OUTCOMES[payment.state]
    messages.add_message(request, level, text.format(total=payment.total))


class CheckoutAPI(APIView):
    """Refusals reach the library's exception handler, which answers 409."""

    @idempotent(required=True)
    def post(self, request: Request) -> Response:
        form = OrderForm(request.data if isinstance(request.data, dict) else {})
        if not form.is_valid():
            return Response(form.errors, status=400)
        order = checkout.buy_now(Wallet.of(request.user), **form.cleaned_data)
        return Response({"order": order.pk}, status=201)


def voucher_code(request: HttpRequest) -> str:
    return str(Voucher.spelled(request.POST.get("code", ""))[:50])


@shopper_action
@idempotent
@lock_view(lambda request: f"voucher:{voucher_code(request)}", timeout=5)
def redeem(request: HttpRequest) -> HttpResponse:
    """One code, sent to three servers at once, pays once."""
    voucher = Voucher.objects.filter(code__iexact=voucher_code(request)).first()
    if voucher is None:
        messages.error(request, "That code is not valid.")
    elif voucher.redeemed:
        messages.error(request, "That voucher has already been redeemed.")
    else:
        try:
            voucher.pay_into(Wallet.of(request.user))
        except ValueError:
            messages.error(request, "Your wallet cannot hold that much. Try it later.")
        else:
            messages.success(request, f"Redeemed. {voucher.value} is in your wallet.")
    return redirect("storefront")


class TopUpForm(forms.Form):
    id = forms.CharField(max_length=200)
    wallet = forms.ModelChoiceField(Wallet.objects.all())
    amount = forms.DecimalField(max_digits=8, decimal_places=2, min_value=CENT)


@csrf_exempt
@require_POST
def payment_webhook(request: HttpRequest) -> HttpResponse:
    """A provider may resend an event for days. The key has it credited only once."""
    secret = settings.PAYMENT_WEBHOOK_SECRET.encode()
    expected = hmac.new(secret, request.body, "sha256").hexdigest()
    if not constant_time_compare(expected, request.headers.get("Signature", "")):
        return HttpResponse(status=403)
    form = TopUpForm(json.loads(request.body))
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    event = form.cleaned_data
    try:
        key = f"event:{event['id']}"
        event["wallet"].deposit(event["amount"], key=key, note="Top-up")
    except (KeyReused, ValueError) as error:
        return JsonResponse({"amount": [str(error)]}, status=400)
    return HttpResponse(status=204)
