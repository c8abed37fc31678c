from __future__ import annotations

import hmac
import json
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from django_distlock import InsufficientFunds, InsufficientStock
from django_distlock.decorators import idempotent, lock_view
from shop.models import Order, Product, Voucher, Wallet, checkout


class CheckoutForm(forms.Form):
    product = forms.ModelChoiceField(Product.objects.all())
    quantity = forms.IntegerField(min_value=1, max_value=1000)

    def place(self, user: Any) -> Order | None:
        """Return the order, or else leave the reason in ``errors``."""
        if self.is_valid():
            try:
                return checkout(wallet_of(user), **self.cleaned_data)
            except InsufficientStock as error:
                self.add_error(None, f"Only {error.available} left.")
            except InsufficientFunds as error:
                self.add_error(None, f"You are {error.short_by} short.")
        return None


def wallet_of(user: Any) -> Wallet:
    return Wallet.objects.get_or_create(owner=user)[0]


@login_required
def storefront(request: HttpRequest) -> HttpResponse:
    context = {"products": Product.objects.all(), "wallet": wallet_of(request.user)}
    return render(request, "shop/storefront.html", context)


@login_required
@require_POST
@idempotent(required=True)
def checkout_page(request: HttpRequest) -> HttpResponse:
    """A double click, or a reload, makes one order."""
    form = CheckoutForm(request.POST)
    order = form.place(request.user)
    problems = " ".join(
        str(error) for errors in form.errors.values() for error in errors
    )
    messages.info(request, f"Order {order.pk} is placed." if order else problems)
    return redirect("storefront")


class CheckoutAPI(APIView):
    @idempotent(required=True)
    def post(self, request: Request) -> Response:
        form = CheckoutForm(request.data if isinstance(request.data, dict) else {})
        if order := form.place(request.user):
            return Response({"order": order.pk}, status=201)
        return Response(form.errors, status=400)


def voucher_code(request: HttpRequest) -> str:
    return request.POST.get("code", "").strip().upper()[:20]


@login_required
@require_POST
@lock_view(lambda request: f"voucher:{voucher_code(request)}", timeout=5)
@transaction.atomic
def redeem(request: HttpRequest) -> HttpResponse:
    """One code, sent to three servers at once, pays once."""
    voucher = Voucher.objects.filter(code=voucher_code(request), redeemed=False).first()
    if voucher:
        wallet_of(request.user).deposit(voucher.value)
        voucher.redeemed = True
        voucher.save()
    messages.info(request, "Redeemed." if voucher else "That code is not valid.")
    return redirect("storefront")


def signed_event_id(request: HttpRequest) -> Any:
    """Check the signature here, so that a forgery cannot use up an event's id."""
    secret = settings.PAYMENT_WEBHOOK_SECRET.encode()
    expected = hmac.new(secret, request.body, "sha256").hexdigest()
    if not hmac.compare_digest(
        expected.encode(), request.headers.get("Signature", "").encode()
    ):
        raise PermissionDenied
    return json.loads(request.body)["id"]


@csrf_exempt
@require_POST
@idempotent(key=signed_event_id, scope="payment provider", required=True)
def payment_webhook(request: HttpRequest) -> HttpResponse:
    """Providers deliver an event at least once. The wallet is credited exactly once."""
    event = json.loads(request.body)
    get_object_or_404(Wallet, pk=event["wallet"]).deposit(event["amount"])
    return HttpResponse(status=204)
