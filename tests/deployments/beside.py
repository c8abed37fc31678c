"""The packages that a deployment runs beside, set up as their own manuals say.

Each function gets the settings to change. A tracer sends nothing: it notes the SQL that
it has seen in a file. Its telemetry and its questions to cloud providers are off.
"""

import json
import os
from pathlib import Path

#: A server of the test's, which fails it if anything is sent there.
AGENT = os.environ["TEST_AGENT"]


def note_sql(sql):
    with Path(os.environ["TEST_FOLDER"], "traced").open("a") as traced:
        print(json.dumps(str(sql)), file=traced)


def datadog(settings):
    os.environ.update(
        DD_TRACE_AGENT_URL=f"http://{AGENT}",
        DD_DOGSTATSD_URL=f"udp://{AGENT}",
        DD_CRASHTRACKING_ENABLED="false",
        DD_INSTRUMENTATION_TELEMETRY_ENABLED="false",
        DD_REMOTE_CONFIGURATION_ENABLED="false",
        DD_TRACE_STATS_COMPUTATION_ENABLED="false",
    )
    import ddtrace.auto  # noqa: F401
    from ddtrace.trace import TraceFilter, tracer

    class NoteAndDrop(TraceFilter):
        def process_trace(self, trace):
            for span in trace:
                if span.name == "postgres.query":
                    note_sql(span.resource)

    tracer.configure(trace_processors=[NoteAndDrop()])


def newrelic(settings):
    from newrelic import agent
    from newrelic.api.database_trace import DatabaseTrace
    from newrelic.common import system_info

    def create_node(trace, real=DatabaseTrace.create_node):
        note_sql(trace.sql)
        return real(trace)

    DatabaseTrace.create_node = create_node
    system_info.getips = list  # It would ask for a route to a public address.
    options = agent.global_settings()
    options.developer_mode = options.enabled = True  # It has a collector of its own.
    options.startup_timeout = 30
    for option in dir(options.utilization):
        if option.startswith("detect_"):
            setattr(options.utilization, option, False)
    agent.initialize()


def elastic(settings):
    import elasticapm.utils
    from elasticapm.base import Client

    def queue(client, kind, event, flush=False):
        if event.get("subtype") == "postgresql" and event["action"] == "query":
            note_sql(event["context"]["db"]["statement"])

    Client.queue = queue
    elasticapm.utils.fqdn = "tests"  # It would ask a name server.
    settings["INSTALLED_APPS"] += ["elasticapm.contrib.django"]
    settings["ELASTIC_APM"] = {
        "SERVICE_NAME": "tests",
        "SERVER_URL": f"http://{AGENT}",
        "TRANSPORT_CLASS": "elasticapm.transport.base.Transport",  # It cannot send.
        "CENTRAL_CONFIG": False,
        "CLOUD_PROVIDER": "none",
        "DISABLE_SEND": True,
        "METRICS_INTERVAL": "0s",
        "SPAN_COMPRESSION_ENABLED": False,
    }


def sentry(settings):
    import sentry_sdk
    from sentry_sdk.integrations.django import DjangoIntegration

    class Nowhere(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            pass

    def note(crumb, hint):
        if crumb.get("category") == "query":
            note_sql(crumb["message"])

    sentry_sdk.init(
        dsn=f"http://key@{AGENT}/1",
        transport=Nowhere,
        integrations=[DjangoIntegration()],
        auto_enabling_integrations=False,
        before_breadcrumb=note,
        spotlight=False,
        traces_sample_rate=1.0,
    )


def opentelemetry(settings):
    from opentelemetry import trace
    from opentelemetry.instrumentation.psycopg2 import Psycopg2Instrumentor
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Note(SpanProcessor):
        def on_end(self, span):
            note_sql(span.attributes.get("db.statement"))

    provider = TracerProvider()
    provider.add_span_processor(Note())
    trace.set_tracer_provider(provider)
    Psycopg2Instrumentor().instrument()


def cacheops(settings):
    settings["INSTALLED_APPS"] += ["cacheops"]
    settings["CACHEOPS_REDIS"] = os.environ["TEST_REDIS_URL"]
    settings["CACHEOPS"] = {"*.*": {"ops": "all", "timeout": 3600}}


def cachalot(settings):
    settings["INSTALLED_APPS"] += ["cachalot"]
    settings["CACHES"] = {
        "default": {
            "BACKEND": "django.core.cache.backends.redis.RedisCache",
            "LOCATION": os.environ["TEST_REDIS_URL"],
        }
    }


def read_only(settings):
    settings["INSTALLED_APPS"] += ["django_read_only"]
