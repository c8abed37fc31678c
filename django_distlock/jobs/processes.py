from django_distlock.jobs.rows import this_machine as this_machine
