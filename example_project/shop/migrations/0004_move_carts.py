from typing import Any

from django.db import migrations
from django.db.models import OuterRef, Subquery


def move_carts(apps: Any, schema_editor: Any) -> None:
    """Turn orders that have no payment into lines. Their reservations soon expire."""
    charges, orders, products, carts = (
        apps.get_model("shop", name).objects.using(schema_editor.connection.alias)
        for name in ("Charge", "Order", "Product", "Cart")
    )
    charges.filter(approved=False).update(outcome="declined")
    names = products.filter(pk=OuterRef("product")).values("name")
    orders.update(name=Subquery(names))
    in_carts = (
        orders.filter(payment=None).exclude(reservation=None).exclude(wallet=None)
    )
    for order in in_carts.order_by("pk"):
        cart, _ = carts.get_or_create(wallet=order.wallet)
        line, _ = cart.lines.get_or_create(
            product=order.product, defaults={"quantity": 0}
        )
        line.quantity += order.quantity
        line.save()
    in_carts.delete()


class Migration(migrations.Migration):
    dependencies = [("shop", "0003_one_reservation_per_cart")]

    operations = [
        migrations.RunPython(move_carts),
        migrations.RemoveField(model_name="charge", name="approved"),
    ]
