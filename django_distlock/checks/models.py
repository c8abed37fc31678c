from django_distlock.checks import check_managers as check_managers
