from django.db import models
from treebeard.al_tree import AL_Node
from treebeard.mp_tree import MP_Node
from treebeard.ns_tree import NS_Node

from django_distlock.models import VersionedMixin


class Named(VersionedMixin):
    name = models.CharField(max_length=50, default="")

    class Meta:
        abstract = True


class PathNode(Named, MP_Node):
    pass


class SetNode(NS_Node, Named):
    pass


class ListNode(Named, AL_Node):
    parent = models.ForeignKey("self", models.CASCADE, null=True)
    sib_order = models.PositiveIntegerField()
