"""The shop's settings, less what only makes a test wait."""

from config.settings import *  # noqa: F403

BANK_DELAY = 0.3
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
