PYTHON ?= python3
VENVS ?= .venvs
QUICK = api cost data decoders external_data float16 folding promises rewrite rules structure verdict

.PHONY: demo test test-lowest lint lavapipe

demo: $(VENVS)/cpu/ready
	mkdir -p build
	$(VENVS)/cpu/bin/bf16conv convert examples/digits/model.onnx --data examples/digits/data \
		-o build/digits.bf16.onnx --html build/digits.html

test: $(VENVS)/test/ready
	$(addprefix VK_ICD_FILENAMES=,$(abspath $(wildcard $(VENVS)/mesa/share/vulkan/icd.d/lvp_icd.*.json))) \
		$(VENVS)/test/bin/pytest -n auto

# A software GPU for the WebGPU tests, which are skipped on a machine that has no GPU.
lavapipe:
	micromamba create --quiet --yes --prefix $(abspath $(VENVS))/mesa --channel conda-forge mesa-lavapipe

test-lowest: $(VENVS)/lowest/ready
	$(VENVS)/lowest/bin/pytest -n auto $(wildcard $(QUICK:%=tests/*/test_%.py))

lint: $(VENVS)/test/ready
	$(VENVS)/test/bin/ruff check .
	$(VENVS)/test/bin/ruff format --check .
	$(VENVS)/test/bin/mypy
	$(VENVS)/test/bin/lint-imports --no-cache

$(VENVS)/lowest/ready: pyproject.toml tests/lowest.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --constraint tests/lowest.txt --editable '.[cpu]' pytest pytest-xdist hypothesis
	touch $@

# An environment is named for the extra that it installs.
$(VENVS)/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable '.[$*]'
	touch $@
