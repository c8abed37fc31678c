from django_distlock.views.responses import refusal_for as refusal_for
