from django_distlock.checks import check_counters as check_counters
