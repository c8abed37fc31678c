from django.urls import include, path

from tests.app import urls

urlpatterns = [
    *urls.urlpatterns,
    path("cms/", include("wagtail.admin.urls")),
    path("pages/", include("wagtail.urls")),
]
