from __future__ import annotations

import uuid
from datetime import datetime

from django import template
from django.utils.html import format_html

from django_distlock.text import brief, printable
from django_distlock.views.identity import FIELD, mark_visitor

register = template.Library()
register.filter("distlock_text", printable)
register.filter("distlock_seconds", brief)


@register.filter
def distlock_age(moment: datetime, now: datetime) -> str:
    return brief((now - moment).total_seconds())


@register.filter
def distlock_site(site: str) -> str:
    """Return the last two parts of a file's path, and the line."""
    return printable("/".join(site.split("/")[-2:]))


@register.simple_tag(takes_context=True)
def idempotency_field(context: template.Context) -> str:
    """Render the hidden field that lets ``@idempotent`` recognise a resent form."""
    request = getattr(context, "request", None)
    if request and not getattr(
        getattr(request, "user", None), "is_authenticated", False
    ):
        mark_visitor(request)
    return format_html(
        '<input type="hidden" name="{}" value="{}">', FIELD, uuid.uuid4()
    )
