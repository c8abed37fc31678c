"""The parts of the view decorators, which ``django_distlock.decorators`` exports."""
