PYTHON ?= python3
VENVS ?= .venvs

.PHONY: demo test lint

demo: $(VENVS)/cpu/ready
	mkdir -p build
	$(VENVS)/cpu/bin/bf16conv convert examples/digits/model.onnx --data examples/digits/data \
		-o build/digits.bf16.onnx --html build/digits.html

test: $(VENVS)/test/ready
	$(VENVS)/test/bin/pytest -n auto

lint: $(VENVS)/test/ready
	$(VENVS)/test/bin/ruff check .
	$(VENVS)/test/bin/ruff format --check .
	$(VENVS)/test/bin/mypy
	$(VENVS)/test/bin/lint-imports --no-cache

# An environment is named for the extra that it installs.
$(VENVS)/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[$*]'
	touch $@
