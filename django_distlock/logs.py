import logging

logger = logging.getLogger("django_distlock")
