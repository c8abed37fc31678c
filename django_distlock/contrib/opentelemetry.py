"""Spans and metrics for OpenTelemetry, made from the public signals.

Call ``instrument()`` once, where the rest of your tracing is set up. A span is made
when its wait or its hold has ended, and dated back. So nothing is kept for each lock,
and it does not matter which thread reports the end.
"""

from __future__ import annotations

from time import time_ns
from typing import Any

from opentelemetry import metrics, trace

from django_distlock import signals
from django_distlock.operations.totals import Subject, admit
from django_distlock.utils import printable

SCOPE = "django_distlock"
#: The histograms' bounds, in seconds. The SDK's own are meant for milliseconds.
BUCKETS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 60, 300, 3600)
#: For each signal: what has ended, the argument with its length, and how it ended.
EVENTS = {
    signals.lock_acquired: ("wait", "waited", "acquired"),
    signals.lock_timed_out: ("wait", "waited", "timeout"),
    signals.lock_released: ("hold", "held", "released"),
    signals.lock_lost: ("hold", "held", "lost"),
}
FAILURES = {"timeout", "lost"}


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Report every lock, to these providers or else to the global ones."""
    uninstrument()
    reporter = SpanAndMetricReporter(
        trace.get_tracer(SCOPE, tracer_provider=tracer_provider),
        metrics.get_meter(SCOPE, meter_provider=meter_provider),
    )
    for signal in EVENTS:
        signal.connect(reporter.report, weak=False, dispatch_uid=__name__)


def uninstrument() -> None:
    """Stop reporting."""
    for signal in EVENTS:
        signal.disconnect(dispatch_uid=__name__)


class SpanAndMetricReporter:
    def __init__(self, tracer: trace.Tracer, meter: metrics.Meter) -> None:
        self._tracer = tracer
        self._histograms = {
            phase: meter.create_histogram(
                f"distlock.{phase}.duration",
                unit="s",
                description=description,
                explicit_bucket_boundaries_advisory=BUCKETS,
            )
            for phase, description in (
                ("wait", "How long callers waited for a lock."),
                ("hold", "How long callers held a lock."),
            )
        }
        self._subjects: set[Subject] = set()

    def report(
        self, signal: Any, name: str, template: str, backend: str, **kwargs: Any
    ) -> None:
        phase, argument, outcome = EVENTS[signal]
        seconds = kwargs[argument]
        end = time_ns()
        if template == name:
            # Names that were formatted by hand would each make a time series.
            subject = admit((backend, name), self._subjects)
            self._subjects.add(subject)
            template = subject[1]
        attributes = {
            "distlock.backend": backend,
            "distlock.template": printable(template),
            "distlock.outcome": outcome,
        }
        self._histograms[phase].record(seconds, attributes)
        span = self._tracer.start_span(
            f"distlock.{phase}",
            attributes=attributes | {"distlock.name": printable(name)},
            start_time=end - round(seconds * 1e9),
        )
        if outcome in FAILURES:
            span.set_status(trace.StatusCode.ERROR, outcome)
        span.end(end)
