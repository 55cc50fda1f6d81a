PYTHON ?= python3
# The checks keep their own tools here, outside the tracked tree.
export TOOLS ?= $(HOME)/.cache/mcp-daemonize
RUFF = $(TOOLS)/lint/bin/ruff --config .ci/ruff.toml
# The module tells every linter to leave it alone. Ours get a copy in which those comments mean nothing.
EXPOSED = $(TOOLS)/lint/exposed/mcp_daemonize.py
EXPOSE = mkdir -p $(dir $(EXPOSED)) && sed -E 's/^(. (ruff|flake8|isort|fmt)):/\1;/' mcp_daemonize.py >$(EXPOSED)

.PHONY: help test test-virtual test-portable test-windows lint format interop hosts bench

help: ## list these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1: /p' Makefile

test: ## run the test suite; needs only Python
	$(PYTHON) -m unittest test_mcp_daemonize

test-virtual: ## only the stories in virtual time: the rules of the verdict, in a few seconds
	$(PYTHON) -m unittest test_mcp_daemonize.virtual_time

test-portable: ## the same without /proc and the subreaper, as on macOS
	DAEMONIZE_TEST_PORTABLE=1 $(PYTHON) -m unittest test_mcp_daemonize

test-windows: ## the same with Windows Python, under Wine
	.ci/install windows
	bash -o pipefail -c 'WINEDEBUG=-all WINEPREFIX=$(TOOLS)/wine wine $(TOOLS)/windows-python/python.exe \
		-m unittest test_mcp_daemonize </dev/null 2>&1 | cat'

lint: ## ruff on all code, mypy on the module, actionlint on the workflow
	.ci/install lint
	$(EXPOSE)
	$(RUFF) check --no-cache . .ci $(EXPOSED)
	$(RUFF) format --no-cache --check . .ci $(EXPOSED)
	$(TOOLS)/lint/bin/mypy --strict --cache-dir $(TOOLS)/mypy mcp_daemonize.py
	$(TOOLS)/actionlint/bin/actionlint .github/workflows/test.yml

format: ## format all code
	.ci/install lint
	$(EXPOSE)
	$(RUFF) format --no-cache . .ci $(EXPOSED)
	sed -E 's/^(. (ruff|flake8|isort|fmt));/\1:/' $(EXPOSED) >mcp_daemonize.py

interop: ## official clients, the MCP schemas, real dev servers, recorded logs, installs
	.ci/install interop
	.ci/install browser
	PYTHONPATH=. $(TOOLS)/interop/bin/python -m unittest discover -v -s .ci/interop

hosts: ## set-up and the hooks in real agent hosts; needs ../shared and HOSTS_ROOT
	$(PYTHON) -B .ci/hosts.py

bench: ## measure speed and memory against their targets
	PYTHONPATH=. $(PYTHON) .ci/bench.py
