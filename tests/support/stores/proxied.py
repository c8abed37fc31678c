from contextlib import ExitStack, contextmanager

from tests.support.proxy import Proxy


@contextmanager
def proxied(store, servers=None, **overrides):
    """Reach each of a store's servers through a proxy, and yield the proxies."""
    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(s.port)) for s in servers or store.servers]
        ports = [proxy.port for proxy in proxies]
        store.configure(**store.settings_through(ports), **overrides)
        yield proxies
        store.configure()  # Closes the backend while it can still say goodbye.
