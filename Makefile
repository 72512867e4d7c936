# Every target sets up the virtual environment that it needs.
PYTHON ?= python3
PYTHON_312 ?= python3.12
PYTEST = -m pytest -n 2 --dist loadfile
UV = .venv/bin/uv --quiet

.PHONY: demo test test-full test-reference test-gpu-compiler test-gpu test-compile test-imports lint

demo: .venv/.base
	.venv/bin/dsjax generate "Once upon a time"

# Tiny models take longer to compile than to run, so LLVM does not optimise them here. It does in the other targets.
test: .venv/.test
	XLA_FLAGS=--xla_backend_optimization_level=0 .venv/bin/python $(PYTEST)

test-full: .venv/.test
	.venv/bin/python -m pytest -n 2 -m "not reference and not gpu_compiler"

# httpcore2 overflows on a timeout above 2**31 ms, which some environments set for a slow mirror.
test-reference: .venv-reference/.ready
	HF_HUB_ETAG_TIMEOUT=3600 .venv-reference/bin/python $(PYTEST) -m reference

test-gpu-compiler: .venv/.cuda
	.venv/bin/python -m pytest -n 2 -m "gpu_compiler and not full"

test-gpu: .venv/.cuda
	.venv/bin/python -m pytest --gpu -m gpu_compiler tests/test_gpu_kernels.py tests/test_gpu_models.py tests/test_real_weights.py

test-compile: .venv/.cuda
	.venv/bin/python -m pytest -n 2 -m "gpu_compiler and full"

# GPU images with Python 3.12 and JAX 0.11.2 run the package from source.
test-imports: .venv-312/.ready
	.venv-312/bin/python -m scripts.import_modules

lint: .venv/.test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv
	$(UV) pip install --python .venv --editable .
	touch $@

.venv/.test: .venv/.base
	$(UV) pip install --python .venv --editable ".[test,lint]"
	touch $@

.venv/.cuda: .venv/.test
	$(UV) pip install --python .venv --editable ".[test,lint,cuda]"
	touch $@

# PyTorch and JAX's CUDA plugin require different versions of NVIDIA's libraries, so PyTorch has its own environment.
.venv-reference/.ready: .venv/.base
	$(UV) venv --clear --python .venv $(@D)
	$(UV) pip install --python $(@D) --editable ".[test,reference]"
	touch $@

# The dependencies only. The override replaces the JAX requirement, so the CUDA plugin is not installed.
.venv-312/.ready: .venv/.base
	$(UV) venv --clear --no-project --python $(PYTHON_312) $(@D)
	echo "jax==0.11.2" > $(@D)/overrides.txt
	$(UV) pip install --python $(@D) --overrides $(@D)/overrides.txt --requirements pyproject.toml \
		--extra cuda --extra plot --extra serve --extra train
	touch $@
