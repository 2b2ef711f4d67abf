"""Files wherever they lie, verified downloads, the cache of derived files, and its one form, `Table`."""
