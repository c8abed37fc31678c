from datetime import datetime

import pytest

from django_distlock.db.raw import NOW
from django_distlock.jobs import runners


@pytest.fixture
def set_clock(monkeypatch):
    """Stop the database's clock at a moment, given as seconds or in ISO 8601."""

    def set_clock(moment):
        if isinstance(moment, str):
            moment = datetime.fromisoformat(moment).timestamp()
        monkeypatch.setitem(NOW, "sqlite", f"({round(moment * 1e6)} + 0)")

    return set_clock


@pytest.fixture(params=["this machine", "another machine"])
def here(request, monkeypatch):
    """Run once where this process can see the others, and once where it cannot."""
    if request.param == "another machine":
        monkeypatch.setattr(runners, "this_machine", lambda: "elsewhere")
    return request.param == "this machine"
