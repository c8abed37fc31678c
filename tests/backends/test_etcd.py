"""What is etcd's own: keys, leases, logins, TLS and protobuf."""

import base64
import copy
import os
import subprocess
import sys
import threading

import pytest
from django.core.exceptions import ImproperlyConfigured

from django_distlock import BackendUnavailable, LockLost, held_locks, lock
from django_distlock.backends.ordered.queues import Watcher
from django_distlock.locks import get_backend
from tests.faults.worker import skew_clock
from tests.support.locks import await_waiters, in_thread, is_free
from tests.support.servers import HOST, eventually, free_port, running
from tests.support.stores.certificates import write_certificates
from tests.support.stores.etcd import EVERYTHING, Etcd
from tests.support.stores.proxied import proxied

pytestmark = pytest.mark.stores("etcd")

LOGIN = {"user": "root", "password": "s3cret"}


class Guarded(Etcd):
    """Wants a password, gives tokens for a second, and has a port for TLS."""

    def __init__(self):
        self.secure_port = free_port()
        super().__init__(
            "--auth-token", "jwt,priv-key=key.pem,sign-method=HS256,ttl=1s",
            "--bcrypt-cost", 4, "--trusted-ca-file", "ca.pem",
            "--cert-file", "cert.pem", "--key-file", "key.pem",
        )  # fmt: skip

    def client_urls(self):
        return f"{super().client_urls()},https://{HOST}:{self.secure_port}"

    def prepare(self):
        write_certificates(self.folder)

    def start(self):
        super().start()
        self.call("auth/user/add", name="root", password="s3cret")
        self.call("auth/role/add", name="root")
        self.call("auth/user/grant", user="root", role="root")
        self.call("auth/enable")
        return self


@pytest.fixture
def guarded(store):
    return running(Guarded)


def leases_by_key(store):
    return {
        base64.b64decode(pair["key"]).decode(): int(pair["lease"])
        for pair in store.server.call("kv/range", **EVERYTHING).get("kvs", [])
        if "lease" in pair
    }


def test_how_a_name_becomes_a_key(store):
    store.forget_locks()
    location = store.settings()["LOCATION"]
    for path, prefix, folder in [
        ("", "", "/distlock/7a6a44c8354ced6b80f3990f8790fb4c"),
        ("/x", "shop/é", "/x/distlock:shop%2F%C3%A9/a8948e5b4c408f4c67c6a68a53f7ac22"),
    ]:
        store.configure(LOCATION=location + path, KEY_PREFIX=prefix)
        for mode, capacity in ({}, 1), ({"shared": True}, 0), ({"limit": 7}, 7):
            with lock("report:42", **mode):
                ((key, lease),) = leases_by_key(store).items()
                assert key == f"{folder}/{lease:x}-0-0_{capacity}_"


def test_a_name_that_is_locked_again_and_again_adds_nothing_to_the_index(store):
    store.forget_locks()
    keys = set()
    for _ in range(5):
        with lock("a", limit=2).acquire(), lock("a", limit=2).acquire():
            keys.update(leases_by_key(store))
    assert len(keys) == 2


def test_a_key_that_is_used_again_is_not_taken_for_the_one_ahead(store):
    store.configure(LEASE=60)
    backend, first = get_backend(), lock("a").acquire()
    (record,), key = held_locks(), first._acquisition.claims["a"].state.key
    first.release()
    with lock("a") as second:
        assert (
            second._acquisition.claims["a"].state.key_prefix
            == first._acquisition.claims["a"].state.key_prefix
        )
        assert not backend.request(backend.read_notes, [key])
        assert not backend.force(record)


def test_a_member_that_lags_does_not_pass_an_earlier_key_off_as_the_one_ahead(store):
    backend, watcher = get_backend(), Watcher(1, lambda: None)
    earlier, marker = lock("a").acquire(), lock("b").acquire()
    # Such a member has yet to delete one key, and to put the next on the same stem.
    ahead = f"{earlier._acquisition.claims['a'].state.key_prefix}{2**40}"
    last = marker._acquisition.claims["b"].state.key

    def watch(keys):
        backend.request(backend.client.watch, keys)

    with backend.watches.watching(watcher, [ahead, last], watch):
        earlier.release()
        marker.release()
        eventually(lambda: last in watcher.gone)
    assert watcher.gone == {last}


BESIDE_OPENTELEMETRY = """
import sys
from google.protobuf.internal import api_implementation
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from django_distlock.compat import etcd as api
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric
assert api.RANGE.request.FromString(Span(trace_id=b"a").SerializeToString()).key
assert api_implementation.Type() != "python"
assert "etcd3" not in sys.modules
"""


def test_it_imports_beside_opentelemetry_with_protobuf_at_full_speed(store):
    pytest.importorskip("opentelemetry.proto")
    assert "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION" not in os.environ
    subprocess.run([sys.executable, "-c", BESIDE_OPENTELEMETRY], check=True)


@pytest.mark.parametrize(("asked", "granted"), [(0.1, 1), (2.5, 3)])
def test_the_lease_is_what_the_server_grants(store, asked, granted):
    store.configure(LEASE=asked)
    with lock("a") as held:
        claim = held._acquisition.claims["a"]
        answer = store.server.call("lease/timetolive", ID=claim.state.session.id)
        assert int(answer["grantedTTL"]) == granted == get_backend().lease


def test_a_revoked_lease_is_a_loss_and_is_replaced(store):
    store.configure(LEASE=60)
    with pytest.raises(LockLost, match="lease has ended"), lock("a") as held:
        claim = held._acquisition.claims["a"]
        store.server.call("lease/revoke", ID=claim.state.session.id)
        get_backend().renew([claim])
    with lock("a") as held:
        lease = held._acquisition.claims["a"].state.session
    store.server.call("lease/revoke", ID=lease.id)
    with lock("a", timeout=0):
        assert not is_free("a")


def test_a_put_that_lands_after_its_delete_is_swept_away(store):
    with proxied(store, LEASE=6) as (proxy,), lock("other"):
        proxy.drop_reply_to(b"unanswered")
        with lock("a", label="unanswered"):
            (place,) = get_backend()._doubtful
        late = base64.b64encode(place.key_prefix.encode()).decode()
        note = base64.b64encode(place.note).decode()
        store.server.call("kv/put", key=late, value=note, lease=place.session.id)
        eventually(lambda: place.key_prefix not in leases_by_key(store))


def test_copies_of_one_memory_snapshot_do_not_share_a_key(store, settings):
    settings.DISTLOCK = settings.DISTLOCK | {"copy": settings.DISTLOCK["default"]}
    assert is_free("warm")
    get_backend("copy")._lease = copy.deepcopy(get_backend()._lease)
    with lock("a") as held:
        holders = get_backend().records()
        assert not is_free("a", backend="copy")
        assert get_backend().records() == holders
        with lock("b", backend="copy") as other:
            get_backend("copy").renew([other._acquisition.claims["b"]])
        assert held.token


def test_a_copy_of_a_memory_snapshot_does_not_renew_a_killed_copys_lock(store, spawn):
    def restored():
        get_backend().ping()
        get_backend()._lease = yield
        with lock("a").acquire():
            yield

    store.configure(LEASE=2)
    other = spawn(restored)
    other.result()
    assert is_free("warm")
    other.step(get_backend()._lease)
    other.kill()
    eventually(lambda: is_free("b") and not held_locks(pattern="a"), 15)


def test_compaction_does_not_disturb_a_waiter(store):
    with lock("a"):
        waiter = in_thread(lock("a").acquire)
        await_waiters("a")
        assert is_free("b")
        revision = store.server.call("kv/range", key="AA==")["header"]["revision"]
        store.server.call("kv/compaction", revision=revision, physical=True)
    waiter.result(10).release()


def test_a_fork_waits_until_no_thread_is_inside_grpc(store):
    with proxied(store, LEASE=60) as (proxy,):
        backend, forked = get_backend(), threading.Event()
        backend.ping()
        proxy.replies_flow.clear()
        before = store.server.metric("grpc_server_handled_total")
        request = in_thread(backend.ping)
        eventually(lambda: store.server.metric("grpc_server_handled_total") > before)

        def fork():
            if (child := os.fork()) == 0:
                os._exit(0)
            forked.set()
            os.waitpid(child, 0)

        forker = in_thread(fork)
        assert not forked.wait(0.3)
        proxy.replies_flow.set()
        request.result(10)
        forker.result(10)


def test_a_child_that_was_forked_inside_a_call_is_refused(store, spawn):
    def fork_without_warning():
        backend = get_backend()
        backend.before_fork = lambda: None  # As under uWSGI.
        backend.ping()
        yield
        in_thread(backend.ping)
        yield
        reading, writing = os.pipe()
        if os.fork() == 0:
            try:
                lock("a").try_acquire()
            except BackendUnavailable as error:
                os.write(writing, str(error).encode())
            finally:
                os._exit(0)
        os.close(writing)
        yield os.read(reading, 1000).decode()

    with proxied(store, LEASE=60) as (proxy,):
        parent = spawn(fork_without_warning)
        parent.result()
        proxy.replies_flow.clear()
        before = store.server.metric("grpc_server_handled_total")
        parent.step()
        eventually(lambda: store.server.metric("grpc_server_handled_total") > before)
        assert "--lazy-apps" in parent.step()


def test_a_password_works_without_tls_and_a_wrong_one_is_never_shown(store, guarded):
    store.configure(LOCATION=f"http://root:s3cret@{HOST}:{guarded.port}")
    with lock("a") as held:
        assert held.token
    for options, problem in [
        (LOGIN | {"password": "s3cret?"}, "invalid user ID or password"),
        ({}, "user name is empty"),
    ]:
        store.configure(OPTIONS=options, **store.settings_through([guarded.port]))
        for action in lock("a").acquire, held_locks, get_backend().ping:
            with pytest.raises(BackendUnavailable, match=problem) as caught:
                action()
            assert "s3cret" not in str(caught.value)


def test_a_password_may_be_set_before_the_server_wants_one(store):
    store.configure(OPTIONS=LOGIN)
    assert is_free("a")


def test_an_expired_token_is_replaced_for_requests_and_for_watches(store, guarded):
    def wait_for_one_turn():
        with lock("a"):
            waiter = in_thread(lock("a").acquire)
            eventually(lambda: guarded.metric("etcd_debugging_mvcc_watcher_total"))
        waiter.result(10).release()

    store.configure(LEASE=60, OPTIONS=LOGIN, **store.settings_through([guarded.port]))
    wait_for_one_turn()
    token = dict(get_backend().client.channel.metadata)["token"]
    read = "POST", "/v3/kv/range", '{"key": "AA=="}'
    eventually(lambda: guarded.request(*read, Authorization=token)[0] == 401)
    wait_for_one_turn()


def test_tls_checks_both_ends(store, guarded):
    authority = LOGIN | {"ca_cert": guarded.folder / "ca.pem"}
    files = authority | {
        "cert_cert": guarded.folder / "cert.pem",
        "cert_key": guarded.folder / "key.pem",
    }
    location = f"https://{HOST}:{guarded.secure_port}"
    store.configure(LOCATION=location, OPTIONS=files)
    with lock("a"):
        waiter = in_thread(lock("a").acquire)
        await_waiters("a")
    waiter.result(10).release()
    stranger = guarded.folder / "other-ca.pem"
    for options, problem in [
        (files | {"ca_cert": stranger}, "(?i)certificate.verify.failed"),
        (files | {"cert_key": "s3cret"}, "cannot be read"),
        (authority, "unavailable"),
    ]:
        store.configure(LOCATION=location, OPTIONS=options)
        with pytest.raises(BackendUnavailable, match=problem) as caught:
            lock("a").try_acquire()
        assert "s3cret" not in str(caught.value)


def test_options_that_cannot_work_are_refused(store):
    for location, options, problem in [
        ("a", {"ca_cert": True}, "must be the path"),
        ("a", {"cert_key": "k.pem"}, "both cert_cert and cert_key"),
        ("a", {"grpc_options": "fast"}, "must map names"),
        ("http://a", {"ca_cert": "ca.pem"}, "disagree"),
    ]:
        store.configure(LOCATION=location, OPTIONS=options)
        with pytest.raises(ImproperlyConfigured, match=problem):
            get_backend()


@pytest.mark.stores("etcd")
def test_tokens_rise_across_a_flush_on_a_host_whose_clock_is_behind(store, spawn):
    def token_ten_minutes_ago():
        skew_clock(-600)
        with lock("a") as held:
            return held.token

    with lock("a") as held:
        token = held.token
    store.forget_locks()
    assert spawn(token_ten_minutes_ago).result() > token
