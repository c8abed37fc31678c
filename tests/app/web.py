from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application

from django_distlock import lock

wsgi, asgi = get_wsgi_application(), get_asgi_application()

# So that workers are forked from a process whose backend is in use.
lock("preload", limit=10).acquire().release()
