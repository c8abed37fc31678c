PYTHON ?= python3
SHOP = .venv/bin/python example_project/manage.py
TOX = tests/with-servers .venv-tox/bin/tox
AT_LENGTH = --full -rP --show-capture=stdout $(ARGS)

.PHONY: demo serve quick test faults soak bench docs messages

demo: .venv/ready
	$(SHOP) migrate --verbosity 0
	$(SHOP) race

serve: .venv/ready
	$(SHOP) serve

# What needs no server, and is not marked as slow.
quick: .venv-tox/ready
	$(TOX) run -e lint,all -- --store none --store locmem --store sqlite -m "not slow" \
		$(addprefix tests/,contract core jobs models operations views test_docs.py) $(ARGS)

# The first is installed alone, since two builds at once would share a folder.
test: .venv-tox/ready
	$(TOX) run -e all --notest
	$(TOX) run-parallel --parallel 2 --parallel-no-spinner

faults: .venv-tox/ready
	$(TOX) run -e all -- tests/faults --ignore tests/faults/test_endurance.py $(AT_LENGTH)

soak: .venv-tox/ready
	$(TOX) run -e all -- tests/faults/test_endurance.py $(AT_LENGTH)
	$(TOX) run -e all -- --ignore tests/faults -m soak --timeout 1800 $(AT_LENGTH)
	$(TOX) run -e deployments -- --full $(ARGS)

bench: .venv-tox/ready
	$(TOX) run -e bench -- $(ARGS)

docs: .venv-tox/ready
	$(TOX) run -e docs

# The template of the message catalogue. It needs GNU gettext.
messages: .venv/ready
	cd django_distlock && ../.venv/bin/django-admin makemessages --all --keep-pot --no-location

.venv/ready: setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[rest-framework]"
	touch $@

.venv-tox/ready:
	tests/with-servers $(PYTHON) -m venv .venv-tox
	.venv-tox/bin/pip install --quiet "tox>=4.21"
	touch $@
