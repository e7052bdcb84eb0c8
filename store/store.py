"""Everything that the API and the worker know, behind one object."""

from typing import Self

from onecard.store.cache import Cache
from onecard.store.database import Database, upgrade
from onecard.store.datasets import Datasets
from onecard.store.history import History
from onecard.store.home import Home
from onecard.store.jobs import Jobs
from onecard.store.paces import Paces
from onecard.store.users import Users


class Store:
    def __init__(self, home: Home) -> None:
        database = Database(home.database)
        self.home = home
        self.users = Users(database, home)
        self.datasets = Datasets(database, home)
        self.jobs = Jobs(database)
        self.history = History(database, home)
        self.paces = Paces(database)
        self.cache = Cache(home)

    @classmethod
    def prepare(cls, home: Home) -> Self:
        """Open a home that may be new, or from an earlier version."""
        home.create()
        upgrade(home.database)
        store = cls(home)
        store.users.ensure_admin()
        return store
