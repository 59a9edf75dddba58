"""Where definitions and messages are kept. A store holds opaque bytes and has no queue logic."""

from pkgutil import resolve_name

from hanmq.storage.base import Change, StorageError, StorageFull, Store, StoreBusy, StoreOptions
from hanmq.storage.memory import MemoryStore
from hanmq.storage.sqlite import SQLiteStore

__all__ = ["Change", "StorageError", "StorageFull", "Store", "StoreBusy", "StoreOptions", "make_store"]


def make_store(options: StoreOptions) -> Store:
    """The store that the `storage` setting names, not yet opened."""
    match options.kind:
        case "memory":
            return MemoryStore(options)
        case "folder":
            return SQLiteStore(options)
        case "postgres":
            name, mend = "hanmq.storage.postgres:PostgresStore", " Install HanMQ with its `postgres` extra."
        case "class":
            name, mend = options.location, ""
    try:
        store_class = resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise StorageError(f"Cannot load the store {name}: {error}.{mend}") from None
    if not (isinstance(store_class, type) and issubclass(store_class, Store)):
        raise StorageError(f"The store {name} is not a subclass of hanmq.storage.Store.")
    if missing := ", ".join(sorted(store_class.__abstractmethods__)):
        raise StorageError(f"The store {name} lacks {missing}. docs/storage.md says how to write or port one.")
    return store_class(options)
