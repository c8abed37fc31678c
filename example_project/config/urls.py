from django.contrib import admin
from django.urls import path

from shop import views

urlpatterns = [
    path("", views.storefront, name="storefront"),
    path("checkout/", views.checkout_page, name="checkout"),
    path("redeem/", views.redeem, name="redeem"),
    path("api/checkout/", views.CheckoutAPI.as_view()),
    path("webhooks/payment/", views.payment_webhook),
    path("admin/", admin.site.urls),
]
