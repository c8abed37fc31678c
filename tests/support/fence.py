"""Looks at the default database's fence records, and changes them as others would."""

import os

from django.db import connection

from django_distlock.db.fences.eraser import eraser
from django_distlock.db.fences.sqlite import RecordFiles
from tests.support.stores.databases import sql


def _files():
    folder = RecordFiles(connection.settings_dict["NAME"]).folder
    return list(folder.glob("*"))


def holders():
    """Return whose records are left, once those of ended blocks have been erased."""
    eraser.flush()
    if connection.vendor == "sqlite":
        return [path.suffix[1:] for path in _files()]
    return [holder for (holder,) in sql("SELECT holder FROM django_distlock_fence")]


def records():
    return len(holders())


def overtake():
    """Put a later holder's record in the place of each."""
    if connection.vendor == "sqlite":
        for path in _files():
            path.replace(path.with_suffix(".successor"))
    else:
        sql("UPDATE django_distlock_fence SET holder = 'successor'")


def delete_records():
    if connection.vendor == "sqlite":
        for path in _files():
            path.unlink()
    else:
        sql("DELETE FROM django_distlock_fence")


def leave_old_record():
    """Leave the record of a holder that was killed long ago."""
    if connection.vendor == "sqlite":
        files = RecordFiles(connection.settings_dict["NAME"])
        files.add({(1, "killed")})
        os.utime(files.folder / "1.killed", (0, 0))
    else:
        sql("INSERT INTO django_distlock_fence (id, holder, since) VALUES (1, 'x', 0)")
