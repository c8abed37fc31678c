from tests.support.servers import Redis, running
from tests.support.stores.base import Store
from tests.support.stores.databases import OnMariaDB, OnPostgreSQL


class OneRedis(Store):
    backend = "redis.RedisBackend"
    server = property(lambda self: running(Redis))

    def settings(self):
        return {"LOCATION": self.server.url}

    def forget_locks(self):
        self.server.client().flushall()

    def size(self):
        return self.server.client().dbsize()


class RedisBesidePostgreSQL(OneRedis, OnPostgreSQL, name="redis"):
    clients = ("redis", "hiredis", *OnPostgreSQL.clients)


class RedisBesideMariaDB(OneRedis, OnMariaDB, name="redis+mysql"):
    clients = ("redis", "hiredis", *OnMariaDB.clients)
    whole_contract = False


class RedisBesideSQLite(OneRedis, name="redis+sqlite"):
    clients = ("redis", "hiredis")
    whole_contract = False
