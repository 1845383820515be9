# `make demo` and `make test` do all their own set-up. Windows users: the README has the pip commands.
PYTHON ?= python3
PYTEST := env OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses=2 --dist=loadgroup

ifeq ($(shell uname),Linux)
VIRTUAL_SCREEN := xvfb-run -a -s "-screen 0 1366x768x24"
endif

.PHONY: demo test test-fast coverage

demo: .venv/installed
	$(if $(DISPLAY)$(WAYLAND_DISPLAY),sh scripts/system-packages.sh qt)
	.venv/bin/fedcell demo $(ARGS)

test: .venv-tox/installed
	sh scripts/system-packages.sh qt test
	$(VIRTUAL_SCREEN) .venv-tox/bin/tox -- $(ARGS)

test-fast: .venv/dev-installed
	$(PYTEST) -m "not (window or process or slow)" $(ARGS)

coverage: .venv/dev-installed
	sh scripts/system-packages.sh qt test
	$(VIRTUAL_SCREEN) $(PYTEST) --cov --cov-report=term --cov-report=html $(ARGS)

.venv/dev-installed: .venv/installed
	.venv/bin/python -m pip install --editable ".[all,stardist,dev]"
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --editable ".[gui,formats]"
	touch $@

.venv-tox/installed:
	$(PYTHON) -m venv .venv-tox
	.venv-tox/bin/python -m pip install "tox>=4.20"
	touch $@
