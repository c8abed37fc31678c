import time

from celery import Celery

from django_distlock import lock

app = Celery()


@app.task
@lock("customer:{pk}", timeout=None)
def add_one(pk):
    from tests.app.models import Tally

    value = Tally.objects.get(pk=pk).value
    time.sleep(0.005)  # The work, during which another task could read.
    Tally.objects.filter(pk=pk).update(value=value + 1)
