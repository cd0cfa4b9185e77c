# Needs only make, git and any Python 3. uv goes into .tools, and fetches Python 3.14 and the rest.
PYTHON ?= python3
UV := .tools/bin/uv
RUN := $(UV) run --no-sync
OUT ?= $(if $(SCAN),out,out/phantoms)
VENV ?= $(HOME)/pandfog-env
export OUT SCAN VENV
# Many containers set this. The demo and the tests start many processes, and each would compile every library again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo up env test test-all quick-tests slow-tests lint install pins

demo: $(UV)
	$(UV) sync --locked --inexact --no-dev --extra local
	$(RUN) pandfog demo $(if $(SCAN),"$$SCAN") -o "$$OUT"

up: $(UV)
	$(UV) sync --locked --inexact --no-dev --extra local
	$(RUN) pandfog up

# The plain install, in an environment that outlasts the checkout. One that is there already is upgraded.
env: $(UV)
	test -e "$$VENV/pyvenv.cfg" || $(UV) venv --seed "$$VENV"
	$(UV) pip install --quiet --python "$$VENV" --compile-bytecode --reinstall-package pandfog .

test:
	$(MAKE) --jobs 2 lint quick-tests

test-all: test
	$(MAKE) slow-tests

quick-tests: install
	$(RUN) pytest --numprocesses 3 -m "not slow"

slow-tests: install
	$(RUN) pytest --numprocesses 3 -m slow

lint: install
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports

install: $(UV)
	$(UV) sync --locked --all-extras --no-extra gpu

# After a change to uv.lock: what each Lambda function, and the training job, installs.
pins: $(UV)
	for name in broker inference inbox; do \
	  $(UV) export --quiet --locked --only-group lambda-$$name --no-header --no-annotate --no-hashes \
	    --output-file infra/pandfog_infra/pins/$$name.txt >/dev/null; \
	done
	$(UV) export --quiet --locked --no-dev --extra gpu --no-emit-project --no-header --no-annotate --no-hashes \
	  --output-file infra/pandfog_infra/pins/training.txt >/dev/null

# From the root folder, because a version manager may not have the Python that .python-version names.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.tools"
	.tools/bin/python -m pip install --quiet "uv>=0.13"
