from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Counter",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True,
                        primary_key=True,
                        serialize=False,
                        verbose_name="ID",
                    ),
                ),
                ("value", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.CharField(max_length=32, primary_key=True, serialize=False),
                ),
                ("name", models.TextField()),
                ("backend", models.TextField()),
                ("period", models.BigIntegerField(default=0)),
                ("anchor", models.BigIntegerField(default=0)),
                ("started", models.BigIntegerField()),
                ("finished", models.BigIntegerField(null=True)),
                ("host", models.CharField(max_length=255)),
                ("pid", models.BigIntegerField()),
                ("outcome", models.CharField(max_length=16)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Notice",
            fields=[
                (
                    "id",
                    models.CharField(max_length=40, primary_key=True, serialize=False),
                ),
                ("scope", models.CharField(max_length=32)),
                ("expires", models.BigIntegerField()),
                ("note", models.TextField()),
                ("base", models.BigIntegerField()),
                ("slot", models.BigIntegerField()),
                ("session", models.BigIntegerField()),
                ("held", models.SmallIntegerField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="StoredResponse",
            fields=[
                (
                    "id",
                    models.CharField(max_length=64, primary_key=True, serialize=False),
                ),
                ("fingerprint", models.CharField(max_length=64)),
                ("expires", models.BigIntegerField(db_index=True)),
                ("status", models.PositiveSmallIntegerField()),
                ("headers", models.TextField()),
                ("body", models.BinaryField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Lease",
            fields=[
                (
                    "id",
                    models.CharField(max_length=40, primary_key=True, serialize=False),
                ),
                ("scope", models.CharField(max_length=32)),
                ("expires", models.BigIntegerField()),
                ("note", models.TextField()),
                ("digest", models.CharField(max_length=32)),
                ("ticket", models.BigIntegerField()),
                ("capacity", models.IntegerField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        fields=["digest", "ticket"], name="django_distlock_lease_digest"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Lock",
            fields=[],
            options={
                "verbose_name": "lock",
                "verbose_name_plural": "locks",
                "permissions": (("release_lock", "Can release lock"),),
                "proxy": True,
                "default_permissions": ("view",),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_distlock.notice",),
        ),
    ]
