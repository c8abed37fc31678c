PYTHON ?= python3
SHOP = .venv/bin/python example_project/manage.py
TOX = tests/with-servers .venv-tox/bin/tox run

.PHONY: demo serve test faults soak bench docs

demo: .venv/ready
	$(SHOP) migrate --verbosity 0
	$(SHOP) race

serve: .venv/ready
	$(SHOP) serve

test: .venv-tox/ready
	$(TOX)

faults: .venv-tox/ready
	$(TOX) -e all -- tests/faults --ignore tests/faults/test_endurance.py --full -n 4 --dist worksteal -rP --show-capture=stdout $(ARGS)

soak: .venv-tox/ready
	$(TOX) -e all -- tests/faults/test_endurance.py --full -n 4 --dist worksteal -rP --show-capture=stdout $(ARGS)
	$(TOX) -e deployments -- --full $(ARGS)

bench: .venv-tox/ready
	$(TOX) -e bench -- $(ARGS)

docs: .venv-tox/ready
	$(TOX) -e docs

.venv/ready: setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[rest-framework]"
	touch $@

.venv-tox/ready:
	$(PYTHON) -m venv .venv-tox
	.venv-tox/bin/pip install --quiet "tox>=4.21"
	touch $@
