from django.db import models


class Tally(models.Model):
    value = models.IntegerField(default=0)
