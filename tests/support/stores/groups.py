"""What stores of several servers have in common."""

from contextlib import contextmanager

from tests.support.servers import HOST, eventually, running
from tests.support.stores.base import Store


class Group:
    """Its ``servers`` start side by side, as each may wait for the others."""

    def start(self):
        for server in self.servers:
            server.launch()
        return self.wait_until_ready()

    def wait_until_ready(self):
        for server in self.servers:
            server.wait_until_ready()
        return self


class Ordered(Store):
    """ZooKeeper or etcd, on one server."""

    #: The class of the server, or of the group.
    runs_on = None
    server = property(lambda self: running(self.runs_on))
    servers = property(lambda self: [self.server])

    def settings(self):
        return self.settings_through([server.port for server in self.servers])

    def settings_through(self, ports):
        return {"LOCATION": ",".join(f"{HOST}:{port}" for port in ports)}


class Replicated(Ordered):
    """On a group that elects a leader."""

    whole_contract = False
    server = None
    servers = property(lambda self: running(self.runs_on).servers)

    @contextmanager
    def fail_over(self):
        """Kill the leader, and bring it back afterwards."""
        leaders = eventually(lambda: [each for each in self.servers if each.leads()])
        try:
            with leaders[0].down():
                yield
        finally:
            running(self.runs_on).wait_until_ready()
