"""Packages that keep rows in a tree or in an order, and so move each other's rows."""

import pytest

from django_distlock import VersionConflict
from tests.packages.models.models import (
    Branch,
    ListNode,
    PathNode,
    Product,
    SetNode,
    Step,
)

pytestmark = pytest.mark.usefixtures("database")


def table(model):
    return list(model.objects.order_by("pk").values())


def outdate(row):
    type(row).objects.filter(pk=row.pk).update(name="theirs")


def change_parent(node, target):
    node.parent = target
    node.save()


@pytest.mark.parametrize(
    "move", [change_parent, Branch.move_to, Branch.objects.move_node]
)
def test_a_refused_move_leaves_an_mptt_tree_as_it_was(move):
    root = Branch.objects.create()
    left, right = (Branch.objects.create(parent=root) for _ in "ab")
    Branch.objects.create(parent=left)
    right.refresh_from_db()
    outdate(left)
    before = table(Branch)
    with pytest.raises(VersionConflict):
        move(left, right)
    assert table(Branch) == before
    move(Branch.objects.get(pk=left.pk), Branch.objects.get(pk=right.pk))
    root.name = "edited"
    root.save()
    Branch.objects.update(lft=0, rght=0)
    Branch.objects.rebuild()
    root.save()
    places = Branch.objects.values_list("lft", "rght")
    assert list(places) == [(1, 8), (2, 7), (3, 6), (4, 5)]


@pytest.fixture
def steps(database):
    product = Product.objects.create(sku="a")
    return [Step.objects.create(product=product, name=name) for name in "abc"]


def change_list(step):
    step.product = Product.objects.get_or_create(sku="b")[0]
    step.save()


MOVES = {
    "save": lambda steps: change_list(steps[0]),
    "bottom": lambda steps: steps[0].bottom(),
    "swap": lambda steps: steps[1].swap(steps[0]),
    "delete": lambda steps: steps[0].delete(),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_refused_move_leaves_an_order_as_it_was(steps, move):
    outdate(steps[0])
    before = table(Step)
    with pytest.raises(VersionConflict):
        MOVES[move](steps)
    assert table(Step) == before
    steps[1].save()
    assert Step.objects.get(pk=steps[1].pk).order == 1


def test_a_row_that_others_have_displaced_is_saved_and_moved_from_its_new_place(steps):
    a, b, c = steps
    c.top()
    a.save()
    b.to(1)  # That is where it believes itself to be.
    assert list(Step.objects.values_list("name", "order")) == [
        ("c", 0),
        ("b", 1),
        ("a", 2),
    ]
    c.delete()
    b.delete()
    assert Step.objects.get().order == 0


@pytest.mark.parametrize("model", [PathNode, SetNode, ListNode])
def test_treebeard_does_not_conflict_with_itself(model):
    root = model.add_root(name="root")
    b = root.add_child(name="b")
    c = model.objects.get(pk=root.pk).add_child(name="c")
    b.add_sibling("left", name="a")
    for node in root, b, c:
        node.name = node.name.upper()
        node.save()
    b.move(root, "first-child")
    assert [node.name for node in model.get_tree()] == ["ROOT", "B", "a", "C"]
    assert model.objects.get(pk=root.pk).get_children_count() == 3
    outdate(root)
    with pytest.raises(VersionConflict):
        root.save()
