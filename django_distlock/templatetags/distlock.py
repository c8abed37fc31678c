"""``{% idempotency_field %}``, and the dashboard's own filters."""

from __future__ import annotations

import uuid

from django import template
from django.forms import HiddenInput
from django.utils.html import format_html
from django.utils.safestring import mark_safe

from django_distlock.utils import age, brief, printable

#: The Back button shows a page again without asking the server. Each showing needs a
#: key of its own, or a second purchase would be taken for a repeat of the first.
NEW_KEY_ON_BACK = mark_safe(
    "(field => {"
    " const renew = () => field.value = crypto.getRandomValues(new Uint32Array(4))"
    ".join('-');"
    " if (field) renew();"
    " if (field) addEventListener('pageshow', event => event.persisted && renew());"
    " })(document.currentScript?.previousElementSibling)"
)

register = template.Library()
register.filter("distlock_text", printable)
register.filter("distlock_seconds", brief)
register.filter("distlock_age", age)


@register.filter
def distlock_site(site: str) -> str:
    """Return the last two parts of a file's path, and the line."""
    return printable("/".join(site.split("/")[-2:]))


@register.simple_tag(takes_context=True)
def idempotency_field(context: template.Context) -> str:
    """Render the hidden field that lets ``@idempotent`` recognise a resent form."""
    # Django imports every library of tags as it starts, used or not.
    from django_distlock.views.identity import FIELD, mark_visitor

    request = getattr(context, "request", None)
    user = getattr(request, "user", None)
    if request and not (user and user.is_authenticated):
        mark_visitor(request)
    field = HiddenInput({"autocomplete": "off"}).render(FIELD, uuid.uuid4())
    # Django's own policy has its nonce in the context, and django-csp on the request.
    nonce = context.get("csp_nonce", getattr(request, "csp_nonce", None))
    attribute = "" if nonce is None else format_html(' nonce="{}"', nonce)
    return format_html("{}<script{}>{}</script>", field, attribute, NEW_KEY_ON_BACK)
