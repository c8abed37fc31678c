"""A model keeps the managers that it has, and they learn to lock and to guard."""

import pickle
from typing import Generic, TypeVar

import pytest
from django.apps import apps
from django.contrib.auth.models import UserManager
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, models
from django.db.migrations.state import ModelState, ProjectState
from django.test.utils import isolate_apps

from django_distlock import VersionConflict
from django_distlock.models import LockingQuerySet, StockMixin, VersionedMixin
from tests.app.models import Poster, Shelf


class Own(models.QuerySet):
    def named(self):
        return self.exclude(name="")


class Live(models.Manager):
    def get_queryset(self):
        return Own(self.model, using=self._db).exclude(name="hidden")


@pytest.fixture
def declare():
    def declare(name, /, *bases, meta=(), **attributes):
        attributes |= {"__module__": "tests.app.models"}
        return type(name, bases, attributes | {"Meta": type("Meta", (), dict(meta))})

    with isolate_apps("tests.app"):
        yield declare


@pytest.fixture
def base(declare):
    name = models.CharField(max_length=9, default="")
    return declare(
        "Base", models.Model, meta={"abstract": True}, name=name, objects=Live()
    )


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("mixin", [StockMixin, VersionedMixin])
@pytest.mark.parametrize("order", [1, -1])
def test_an_inherited_manager_stays_and_guards(database, declare, base, mixin, order):
    model = declare("Guarded", *[mixin, base][::order])
    with connection.schema_editor() as editor:
        editor.create_model(model)
    try:
        stale = model.objects.create(name="a")
        model.objects.create(name="hidden")
        with model.objects.all().named().locked() as row:
            if mixin is StockMixin:
                row.add_stock(1)
                stale.stock = 5
            else:
                model.objects.update(name="b")
        with pytest.raises(VersionConflict):
            model.objects.bulk_update(
                [stale], ["stock" if mixin is StockMixin else "name"]
            )
    finally:
        with connection.schema_editor() as editor:
            editor.delete_model(model)


def test_other_models_with_the_same_base_are_left_alone(declare, base):
    declare("Guarded", VersionedMixin, base)
    assert type(declare("Plain", base).objects.all()) is Own


def test_a_method_of_the_models_own_wins(declare):
    class Accounts(models.QuerySet):
        def locked(self):
            return "those that are barred"

    model = declare("Barred", VersionedMixin, objects=Accounts.as_manager())
    assert (
        model.objects.locked()
        == model.objects.all().locked()
        == "those that are barred"
    )


def test_objects_is_added_beside_a_default_manager_of_another_name(declare):
    meta = {"abstract": True}
    base = declare("Base", models.Model, meta=meta, people=models.Manager())
    model = declare("Guarded", base, VersionedMixin)
    assert model._default_manager.name == "people"
    assert isinstance(model.objects.all(), LockingQuerySet)


def test_migrations_see_the_manager_as_it_was_declared(declare):
    model = declare("Person", VersionedMixin, objects=UserManager())
    managers = ModelState.from_model(model).managers
    assert [("objects", UserManager())] == managers == [("objects", UserManager())]
    assert managers[0][1].deconstruct() == UserManager().deconstruct()


@pytest.mark.django_db
def test_an_extended_queryset_can_be_pickled():
    rows = pickle.loads(pickle.dumps(Poster.objects.select_for_share()))
    assert isinstance(rows, LockingQuerySet)
    assert list(rows.titled()) == []


@pytest.mark.parametrize("option", ["default_manager_name", "base_manager_name"])
def test_meta_may_name_the_objects_that_the_mixin_adds(declare, option):
    model = declare("Named", VersionedMixin, meta={option: "objects"}, live=Live())
    default = "objects" if option == "default_manager_name" else "live"
    assert model._default_manager.name == default
    assert getattr(model._meta, option.removesuffix("_name")).name == "objects"


def test_guarding_an_inherited_save_passes_over_no_other_base(declare):
    calls, abstract = [], {"abstract": True}
    base = declare(
        "Base", models.Model, meta=abstract, save=lambda row: calls.append("base")
    )
    audited = declare(
        "Audited", base, meta=abstract, save=lambda row: calls.append("audited")
    )
    parent = declare("Parent", base, VersionedMixin)
    declare("Child", parent, audited)().save()
    assert calls == ["audited"]


@pytest.mark.stores("postgresql", "mysql")
def test_rows_with_a_composite_key_are_locked_by_key(database, declare):
    model = declare(
        "Pair",
        VersionedMixin,
        pk=models.CompositePrimaryKey("a", "b"),
        a=models.IntegerField(),
        b=models.IntegerField(),
    )
    with connection.schema_editor() as editor:
        editor.create_model(model)
    try:
        row = model.objects.create(a=1, b=2)
        with model.objects.distinct().locked_all() as (found,):
            assert found == row
    finally:
        with connection.schema_editor() as editor:
            editor.delete_model(model)


@pytest.mark.stores("sqlite")
def test_update_in_a_data_migration_leaves_the_version_alone(database):
    Shelf.objects.create()
    historical = ProjectState.from_apps(apps).apps.get_model("app.Shelf")
    row = historical.objects.get()
    historical.objects.update(name="migrated")
    assert Shelf.objects.get().version == 1
    row.save()


def test_a_generic_manager_is_extended_and_its_own_objects_keep_their_class(declare):
    class Typed(Generic[TypeVar("T")]):
        def get_queryset(self):
            made.append(Own(self.model))
            return made[-1]

    class Manager(Typed, models.Manager):
        pass

    made, manager = [], Manager()
    rows = declare("Guarded", VersionedMixin, objects=manager).objects.all()
    assert isinstance(rows, LockingQuerySet)
    assert (type(manager), type(made[0])) == (Manager, Own)


@pytest.mark.parametrize("name", ["typo", "id", "version", "stock"])
def test_only_a_plain_column_can_be_exempt(declare, name):
    with pytest.raises(ImproperlyConfigured, match=f"version_exempt has '{name}'"):
        declare("Wrong", StockMixin, VersionedMixin, version_exempt=name)
