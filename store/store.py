"""Everything that the API and the worker know, behind one object."""

from typing import Self

from onecard.store.backup import settle_in
from onecard.store.cache import Cache
from onecard.store.census import Census
from onecard.store.database import Database
from onecard.store.datasets import Datasets
from onecard.store.disk import Disk
from onecard.store.history import History
from onecard.store.home import Home
from onecard.store.jobs import Jobs
from onecard.store.outlook import Outlooks
from onecard.store.paces import Paces
from onecard.store.queue import Queue
from onecard.store.quotas import Quotas
from onecard.store.readers import Readers
from onecard.store.reservations import Reservations
from onecard.store.reuse import Reuse
from onecard.store.upgrades import upgrade
from onecard.store.users import Users
from onecard.store.webhook import Webhook


class Store:
    def __init__(self, home: Home) -> None:
        database = Database(home.database)
        self.home = home
        self.users = Users(database, home)
        self.datasets = Datasets(database, home)
        self.jobs = Jobs(database, home)
        self.queue = Queue(database)
        self.reservations = Reservations(database)
        self.outlooks = Outlooks(home, self.queue, self.reservations)
        self.reuse = Reuse(database, home)
        self.history = History(database, home)
        self.paces = Paces(database)
        self.disk = Disk(database, home)
        self.cache = Cache(home)
        self.quotas = Quotas(database, self.disk)
        self.readers = Readers(database)
        self.webhook = Webhook(database)
        self.census = Census(database)

    @classmethod
    def prepare(cls, home: Home) -> Self:
        """Open a home that may be new, from an earlier version, or restored in another folder."""
        home.create()
        upgrade(home.database)
        store = cls(home)
        settle_in(store.jobs.database, home)
        store.users.ensure_admin()
        return store
