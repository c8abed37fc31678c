"""treebeard 7 moves rows through the manager, where earlier releases use the model."""

import pytest
from treebeard.forms import movenodeform_factory

from django_distlock import VersionConflict
from tests.packages.trees.models import ListNode, PathNode, SetNode

pytestmark = [
    pytest.mark.usefixtures("database"),
    pytest.mark.parametrize("model", [PathNode, SetNode, ListNode]),
]


def outline(model):
    return [(node.name, node.get_depth()) for node in model.objects.get_tree()]


def test_nodes_stay_current_while_the_tree_grows_around_them(model):
    nodes = model.objects
    root = nodes.add_root({"name": "root"})
    b = nodes.add_child(root, {"name": "b"})
    c = nodes.add_child(nodes.get(pk=root.pk), {"name": "c"})
    nodes.add_sibling(b, "left", {"name": "a"})
    nodes.add_sibling(c, "left", {"name": "before c"})
    for node in root, b, c:
        node.name = node.name.upper()
        node.save()
    nodes.move(b, c, "first-child")
    expected = [("ROOT", 1), ("a", 2), ("before c", 2), ("C", 2), ("B", 3)]
    assert outline(model) == expected
    assert nodes.get_children_count(nodes.get(pk=root.pk)) == 3


def test_a_refused_change_leaves_the_tree_as_it_was(model):
    root = model.objects.add_root({"name": "root"})
    a, b = (model.objects.add_child(root, {"name": name}) for name in "ab")
    model.objects.filter(pk=a.pk).update(name="theirs")
    before = list(model.objects.order_by("pk").values())
    form = movenodeform_factory(model, fields=["name"])(
        {
            "name": "mine",
            "treebeard_position": "first-child",
            "treebeard_ref_node": b.pk,
        },
        instance=a,
    )
    assert form.is_valid(), form.errors
    for change in form.save, a.save, a.delete:
        with pytest.raises(VersionConflict):
            change()
        assert list(model.objects.order_by("pk").values()) == before
