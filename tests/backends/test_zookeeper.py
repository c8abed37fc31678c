"""What is ZooKeeper's own: paths, sessions, ACLs and TLS."""

import logging
import threading
from contextlib import suppress

import pytest
from django.core.exceptions import ImproperlyConfigured

from django_distlock import BackendUnavailable, LockLost, TooManyLocks, held_locks, lock
from django_distlock.backends.ordered.servers import Retry
from django_distlock.locks import get_backend
from django_distlock.utils.clock import monotonic
from tests.support.locks import in_thread, is_free
from tests.support.servers import HOST, eventually, free_port, running
from tests.support.stores.certificates import write_certificates
from tests.support.stores.proxied import proxied
from tests.support.stores.zookeeper import ZooKeeper

pytestmark = pytest.mark.stores("zookeeper")


class Strict(ZooKeeper):
    """Grants only sessions of 1.5 to 2 s, and has a port for TLS."""

    def __init__(self):
        self.secure_port = free_port()
        super().__init__(
            "minSessionTimeout=1500",
            "maxSessionTimeout=2000",
            f"secureClientPort={self.secure_port}",
            f"secureClientPortAddress={HOST}",
            "serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory",
            "ssl.keyStore.location=pair.pem",
            "ssl.trustStore.location=ca.pem",
            "ssl.hostnameVerification=false",
        )

    def prepare(self):
        write_certificates(self.folder)


@pytest.fixture
def strict(store):
    return running(Strict)


def test_how_a_name_becomes_a_path(store):
    location = store.settings()["LOCATION"]
    for chroot, prefix, folder in [
        ("", "", "/distlock/7a6a44c8354ced6b80f3990f8790fb4c"),
        ("/x", "shop/é", "/x/distlock:shop%2F%C3%A9/a8948e5b4c408f4c67c6a68a53f7ac22"),
    ]:
        store.configure(LOCATION=location + chroot, KEY_PREFIX=prefix)
        for mode, capacity in ({}, 1), ({"shared": True}, 0), ({"limit": 7}, 7):
            with store.server.client() as client:
                with lock("report:42", **mode):
                    node = f"{held_locks()[0].id}_{capacity}_0000000000"
                    assert client.get_children(folder) == [node]
                    assert client.exists(f"{folder}/{node}").ephemeralOwner
                assert not client.exists(folder)


def test_the_last_of_several_to_leave_removes_the_folder(store):
    readers = [lock("a", "b", shared=True).acquire() for _ in range(3)]
    for reader in readers:
        reader.release()
    with store.server.client() as client:
        assert client.get_children(get_backend().root) == []


def test_the_next_process_removes_the_folders_of_a_killed_one(store, strict, spawn):
    def hold_many():
        with lock(*map(str, range(600))):
            yield

    store.configure(**store.settings_through([strict.port]))
    holder, root = spawn(hold_many), get_backend().root
    holder.result()
    holder.kill()
    with strict.client() as client:
        eventually(lambda: not client.get_children(get_backend().folder("0")))
        assert len(client.get_children(root)) == 600
        with lock("a"):
            eventually(lambda: len(client.get_children(root)) == 1)


@pytest.mark.parametrize(
    ("prefix", "limit"), [("", 10_000), ("x" * 410, 2000)], ids=["short", "long"]
)
def test_a_process_may_not_own_more_nodes_than_a_server_can_log(
    store, spawn, prefix, limit
):
    def fill():
        held = [
            lock(*(f"{call}:{n}" for n in range(1000))).acquire()
            for call in range(limit // 1000)
        ]
        with pytest.raises(TooManyLocks, match=f"at most {limit:,} locks"):
            lock("one more").acquire()
        held.pop().release()
        with lock(*(f"again:{n}" for n in range(1000))):
            yield get_backend().session()._client.client_id

    store.configure(KEY_PREFIX=prefix, LEASE=60)
    holder = spawn(fill)
    session = holder.result()
    holder.kill()
    with store.server.client(client_id=session):
        pass  # Closing the session is logged just as its expiry would be.
    eventually(lambda: store.server.metric("ephemerals_count") < limit)
    with store.server.down():
        pass
    assert is_free("0:0")
    store.configure()
    with store.server.down():  # Faster than waiting for the folders to be swept.
        store.server.wipe()


def test_a_release_on_the_connections_own_thread_is_done_later(store):
    """The collector may run a ``__del__`` there, which cannot wait for an answer."""

    def release(client):
        with suppress(BackendUnavailable):
            held.release()
        return client.exists_async("/")

    backend, held = get_backend(), lock("a").acquire()
    backend.session().run([release], Retry(monotonic() + 5))
    eventually(lambda: is_free("a"))


def test_callers_that_keep_arriving_do_not_block_the_connection(spawn):
    """Nobody would empty kazoo's backlog, if its own thread waited to add to it."""

    def keep_arriving():
        def read_as_another_caller_arrives(client):
            in_thread(session.run, [], retry).result()
            return client.exists_async("/")

        session, retry = get_backend().session(), Retry(monotonic() + 60)
        return len(session.run([read_as_another_caller_arrives] * 600, retry))

    assert spawn(keep_arriving).result() == 600


@pytest.mark.parametrize("number", ["2147483647", "-2147483648"])
def test_a_sequence_that_has_run_out_does_not_reorder_the_queue(store, number):
    with store.server.client() as client, lock("b"):
        folder = get_backend().folder("a")
        for name in "z_1_2147483647", f"a_1_{number}":
            client.create(f"{folder}/{name}", ephemeral=True, makepath=True)
        backend = get_backend()
        assert backend.request(backend.read_queues, [folder]) == [
            [f"{folder}/z_1_2147483647", f"{folder}/a_1_{number}"]
        ]
        assert not is_free("a")


@pytest.mark.parametrize(
    ("asked", "granted", "setting"),
    [(60, "2 s", "maxSessionTimeout"), (0.5, "1.5 s", "minSessionTimeout")],
)
def test_a_clamped_session_is_reported(store, strict, asked, granted, setting):
    store.configure(LEASE=asked, **store.settings_through([strict.port]))
    assert get_backend().check(connect=False) == []
    (warning,) = get_backend().check(connect=True)
    assert (warning.id, warning.level) == ("distlock.W006", logging.WARNING)
    assert f"grants {granted}" in warning.msg
    assert setting in warning.hint
    store.configure(LEASE=1.7, **store.settings_through([strict.port]))
    assert get_backend().check(connect=True) == []


def test_a_clamped_session_is_the_lease_by_the_holders_own_clock(store, strict):
    with proxied(store, [strict], LEASE=60) as (proxy,), strict.client() as client:
        with pytest.raises(LockLost), lock("a") as held:
            (claim,) = held._acquisition.claims.values()
            taken = claim.confirmed
            eventually(lambda: claim.confirmed > taken, 5)
            proxy.requests_flow.clear()
            eventually(lambda: not client.exists(claim.state.key))
            assert held.lost
            proxy.requests_flow.set()
        assert is_free("a")


@pytest.mark.stores("zookeeper", "zookeeper-ensemble")
def test_a_holder_allows_for_what_a_follower_has_not_reported(store):
    store.configure(LEASE=30)
    with lock("a") as held:
        claim = held._acquisition.claims["a"]
        trusted = 30 if len(store.servers) == 1 else 20
        assert claim.expires - claim.confirmed == pytest.approx(trusted)
    assert get_backend().check(connect=True) == []


def test_a_session_that_was_given_up_is_not_revived_by_a_restart(store):
    def connection_threads():
        return [t for t in threading.enumerate() if "distlock-zookeeper" in t.name]

    store.configure(LEASE=1)
    held, session = lock("a").acquire(), get_backend().session()
    with store.server.down():
        eventually(lambda: session.over and not connection_threads())
        assert held.lost
    with store.server.client() as client:
        eventually(lambda: not client.exists(held._acquisition.claims["a"].state.key))
    held.release()


def test_a_copy_of_a_memory_snapshot_keeps_its_lock_when_the_original_exits(store):
    with proxied(store, LEASE=30) as (proxy,):
        assert is_free("warm")
        session = get_backend().session()._client.client_id
        proxy.drop_reply_to(b"first request")  # A copy's connection is dead.
        with lock("a", label="first request") as held:
            with store.server.client(client_id=session):
                pass  # The original, which closes its session as it exits.
            assert held.token
            assert len(held_locks()) == 1


def test_a_password_keeps_others_out_and_is_never_shown(store, caplog):
    caplog.set_level(1)
    location = store.settings()["LOCATION"]
    store.configure(LOCATION=f"me:s3cret%40@{location}")
    assert is_free("a")
    store.configure(OPTIONS={"user": "me", "password": "s3cret@"})
    with lock("a") as held:
        assert held.token
    for options in {"user": "me", "password": "s3cret?"}, {}:
        store.configure(OPTIONS=options)
        for action in lock("a").acquire, held_locks, get_backend().ping:
            with pytest.raises(BackendUnavailable, match="password") as caught:
                action()
            assert "s3cret" not in str(caught.value)
    assert "Auth(" in caplog.text
    assert "s3cret" not in caplog.text


def test_a_login_that_the_server_turns_down_is_an_error(store):
    store.configure(OPTIONS={"auth_data": [("no-such-scheme", "x")]})
    with pytest.raises(BackendUnavailable, match="authentication failed"):
        lock("a").acquire()


def test_tls_checks_both_ends(store, strict, tmp_path):
    files = {"ca": strict.folder / "ca.pem", "certfile": strict.folder / "pair.pem"}
    store.configure(LOCATION=f"zks://{HOST}:{strict.secure_port}", OPTIONS=files)
    with lock(*(f"n{n}" for n in range(200)), timeout=10):
        assert len(held_locks()) == 200
    stranger = strict.folder / "other-ca.pem"
    for host, options, problem in [
        (HOST, files | {"ca": stranger}, "certificate verify failed"),
        ("localhost", files, "unavailable"),
        (HOST, files | {"ca": tmp_path / "missing.pem"}, "No such file"),
        (HOST, {"ca": files["ca"]}, "unavailable"),
    ]:
        store.configure(LOCATION=f"{host}:{strict.secure_port}", OPTIONS=options)
        with pytest.raises(BackendUnavailable, match=problem):
            lock("a").try_acquire()


def test_options_that_cannot_work_are_refused(store):
    for location, options, problem in [
        ("a", {"use_ssl": "yes"}, "must be True or False"),
        ("a", {"auth_data": ["digest"]}, "pairs"),
        ("a", {"keyfile": "k.pem"}, "no certfile"),
        ("zks://a", {"use_ssl": False}, "disagree"),
        ("zk://a", {"ca": "ca.pem"}, "disagree"),
    ]:
        store.configure(LOCATION=location, OPTIONS=options)
        with pytest.raises(ImproperlyConfigured, match=problem):
            get_backend()
