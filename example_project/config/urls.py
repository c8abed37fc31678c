from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path

from shop import views

urlpatterns = [
    path("", views.storefront, name="storefront"),
    path("login/", LoginView.as_view(), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("cart/", views.add_to_cart, name="add"),
    path("cart/quantity/", views.set_quantity, name="quantity"),
    path("checkout/", views.pay, name="pay"),
    path("payments/<int:pk>/ask/", views.ask_the_bank, name="ask"),
    path("redeem/", views.redeem, name="redeem"),
    path("api/checkout/", views.CheckoutAPI.as_view()),
    path("webhooks/payment/", views.payment_webhook),
    path("admin/", admin.site.urls),
]
