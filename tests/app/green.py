"""The application for gevent workers. Django itself needs the patch to come first."""

from gevent import monkey

monkey.patch_all()

from tests.app.web import wsgi as wsgi  # noqa: E402
