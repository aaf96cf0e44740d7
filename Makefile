# Each task sets up what it needs, given a C++20 compiler and Python 3.10 or later.

# A built-in rule would try to make the folder src/ops/attention from attention.cc.
MAKEFLAGS += --no-builtin-rules

PYTHON ?= python3
VENV := $(CURDIR)/.venv
# PyTorch is several gigabytes, so the frameworks and the race's peers live outside the checkout.
PEERS ?= $(HOME)/.cache/oarlock/peers
PEERS_PYTHON ?= $(PYTHON)
PEERS_GROUP ?= frameworks
# The environment that builds Oarlock for those. From Python 3.12, one build serves later ones too.
BUILDER ?= $(PEERS)-build
BUILDER_PYTHON ?= $(PEERS)/bin/python
PEERS_BUILD := build/$(notdir $(BUILDER))
TESTS ?= tests/frameworks
ACTIONLINT ?= $(HOME)/.cache/oarlock/actionlint
OUTER_PATH := $(PATH)
export PATH := $(VENV)/bin:$(PATH)
# The GPU plug-in takes minutes to compile, so only the tasks that need it build it.
export OARLOCK_BUILD_GPU ?= OFF

PIP := "$(VENV)/bin/python" -m pip --quiet
BUILD_PACKAGE := $(PIP) install --no-build-isolation --config-settings build-dir=build/python
# uv shares the gigabytes that environments have in common.
INSTALL := "$(VENV)/bin/uv" pip install --quiet
# uv installs no bytecode, and without it each process would spend long on importing a framework.
IN_FRAMEWORKS := PYTHONDONTWRITEBYTECODE= PYTHONPATH="$(CURDIR)/$(PEERS_BUILD)/site" \
  "$(PEERS)/bin/python" -m pytest -q
EMULATED := $(CURDIR)/build/emulated/tests/gpu/emulator/emulated
PACKAGE_SOURCES := pyproject.toml CMakeLists.txt $(shell find cmake include src python -not -path '*__pycache__*')
CXX_SOURCES := $(shell find bench examples include python src tests -name '*.c' -o -name '*.cc' -o -name '*.cpp' -o -name '*.cu' -o -name '*.h')

.PHONY: help demo test test-cpp test-python test-frameworks test-versions test-portability test-installs fuzz
.PHONY: test-architectures test-platforms test-gpu test-gpu-emulated bench-gpu emulators frameworks
.PHONY: lint lint-workflows format bench bench-race bench-frameworks bench-models bench-extension
.PHONY: bench-graph-memory bench-longformer docs
.PHONY: bench-masks bench-kernels bench-sweeps bench-quality bench-instructions peers clean
.PRECIOUS: .venv/has-%

help: ## List the tasks
	@awk -F ':.*## ' '/^[a-z_.-]+:.*## / { printf "make %-22s %s\n", $$1, $$2 }' Makefile

demo: .venv/has-oarlock ## Run attention over a long sequence, beside dense NumPy
	@.venv/bin/oarlock demo

test: test-cpp test-python ## Run the C++ and Python tests

test-cpp: .venv/has-build
	.venv/bin/cmake --preset dev --log-level=WARNING
	.venv/bin/cmake --build build/dev
	.venv/bin/ctest --test-dir build/dev --output-on-failure

test-python: .venv/has-oarlock .venv/has-test
	.venv/bin/pytest -q

# The build's tools stay apart, as it takes a newer NumPy than the tests may have.
frameworks: .venv/has-installer
	test -x "$(PEERS)/bin/python" || "$(PEERS_PYTHON)" -m venv --without-pip "$(PEERS)"
	test -x "$(BUILDER)/bin/python" || "$(BUILDER_PYTHON)" -m venv --without-pip "$(BUILDER)"
	$(INSTALL) --python "$(PEERS)" --upgrade --group $(PEERS_GROUP)
	$(INSTALL) --python "$(BUILDER)" --upgrade --group build
	$(INSTALL) --python "$(BUILDER)" --no-build-isolation --no-deps --reinstall \
	  --config-settings build-dir=$(PEERS_BUILD) --target $(PEERS_BUILD)/site .

test-frameworks: frameworks ## Run the tests in PyTorch, JAX and Paddle, installed in PEERS
	$(IN_FRAMEWORKS) $(TESTS) $(ARGS)

test-architectures: frameworks ## Try each architecture of transformers, and write docs/supported-models.md
	HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR)/$(PEERS_BUILD)/site" \
	  "$(PEERS)/bin/python" tests/frameworks/architectures.py $(ARGS)

test-versions: .venv/has-installer ## Run those on the newest and the oldest versions (needs micromamba)
	tests/versions.sh $(ARGS)

emulators: .venv/has-build
	.venv/bin/cmake --preset emulated --log-level=WARNING
	.venv/bin/cmake --build build/emulated --target emulators

test-gpu-emulated: emulators frameworks .venv/has-oarlock .venv/has-test ## Run the GPU kernels on the CPU, as four chips
	for chip in sm80 gfx90a gfx1030; do \
	  OARLOCK_TEST_GPU="$(EMULATED)_$$chip.so" .venv/bin/pytest -q tests/gpu/kernels $(ARGS) || exit; \
	done
	OARLOCK_TEST_GPU="$(EMULATED)_sm90.so" .venv/bin/pytest -q tests/gpu/kernels/test_attention.py \
	  tests/gpu/kernels/test_selected.py \
	  tests/gpu/kernels/test_backend.py::test_every_operator_and_type_passes_its_table_of_cases $(ARGS)
	OARLOCK_TEST_GPU="$(EMULATED)_sm80.so" $(IN_FRAMEWORKS) tests/gpu/posing $(ARGS)

# With PYTHON's own packages and no network, for the NVIDIA GPU that is there.
test-gpu bench-gpu: export PATH := $(OUTER_PATH)
test-gpu: ## On a GPU: build, test and time the kernels, in stages (ARGS=kernels, for one)
	$(PYTHON) tests/gpu/stages.py $(ARGS)

bench-gpu: ## On a GPU: race PyTorch (ARGS=inverse, for one)
	$(PYTHON) tests/gpu/stages.py benchmarks --only="$(ARGS)"

bench-instructions: .venv/has-oarlock ## Count the GPU kernels' instructions (needs nvcc and nvdisasm)
	.venv/bin/python bench/gpu_instructions.py

test-portability: .venv/has-oarlock ## Run the C++ tests on other platforms (see docs/platforms.md)
	tests/portability.sh $(ARGS)

test-platforms: .venv/has-oarlock .venv/has-test .venv/has-installer ## Build and try the wheels of Windows, ARM64 and macOS
	.venv/bin/pytest -q -rP tests/platforms $(ARGS)

test-installs: .venv/has-oarlock .venv/has-test ## Try each way to install, from outside the checkout
	.venv/bin/pytest -q tests/install

fuzz: .venv/has-build ## Fuzz what reads indices and stored data (needs clang and libclang-rt-dev)
	.venv/bin/cmake --preset fuzz --log-level=WARNING
	.venv/bin/cmake --build build/fuzz
	cd build/fuzz && for name in edges pattern selected sparse weight; do \
	  mkdir -p corpus/$$name && tests/fuzz/fuzz_$$name -max_total_time=180 -len_control=0 \
	    $(ARGS) corpus/$$name || exit; \
	done

lint: .venv/has-build .venv/has-lint ## Run the linters (needs clang-format and clang-tidy)
	@clang-format --dry-run --Werror $(CXX_SOURCES)
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy
	@rm -rf build/lint
	.venv/bin/cmake --preset lint --log-level=WARNING -DPython_EXECUTABLE="$(VENV)/bin/python"
	@find build/lint -name 'unity_*.c*' -not -path '*nanobind*' \
	  | xargs -n 1 -P "$$(getconf _NPROCESSORS_ONLN)" \
	  clang-tidy --quiet -p build/lint --extra-arg=-fno-caret-diagnostics \
	  --extra-arg=-Wno-unknown-warning-option

docs: .venv/has-docs .venv/has-lint ## Build the manual as a site, in build/site
	NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build --config-file docs/site/mkdocs.yml

compile_commands.json: .venv/has-build ## Describe the build, for editors
	.venv/bin/cmake --preset editor --log-level=WARNING -DPython_EXECUTABLE="$(VENV)/bin/python"
	ln -sf build/editor/compile_commands.json .

lint-workflows: ## Check the GitHub Actions workflow (needs micromamba)
	test -x "$(ACTIONLINT)/bin/actionlint" || \
	  micromamba create --yes --quiet --prefix "$(ACTIONLINT)" --channel conda-forge actionlint
	"$(ACTIONLINT)/bin/actionlint" .github/workflows/*.yml

format: .venv/has-lint ## Format the sources
	@clang-format -i $(CXX_SOURCES)
	.venv/bin/ruff check --fix-only
	.venv/bin/ruff format

bench: ## Run all the benchmarks, one after another
	@$(MAKE) --no-print-directory bench-kernels
	@$(MAKE) --no-print-directory bench-race ARGS=attention
	@$(MAKE) --no-print-directory bench-race ARGS="serving --plot build/serving-race.png"
	@$(MAKE) --no-print-directory bench-race ARGS="bfloat16 --plot build/bfloat16-race.png"
	@$(MAKE) --no-print-directory bench-race ARGS="selected --plot build/selected-race.png"
	@$(MAKE) --no-print-directory bench-race ARGS="grids --plot build/grid-race.png"
	@$(MAKE) --no-print-directory bench-race ARGS="graphs --plot build/graph-race.png"
	@$(MAKE) --no-print-directory bench-graph-memory
	@$(MAKE) --no-print-directory bench-race ARGS="embedding --plot build/embedding-race.png"
	@$(MAKE) --no-print-directory bench-race ARGS="products --plot build/product-race.png"
	@$(MAKE) --no-print-directory bench-race ARGS="linear --plot build/linear-race.png"
	@$(MAKE) --no-print-directory bench-race ARGS="inverse --plot build/inverse-race.png"
	@$(MAKE) --no-print-directory bench-race ARGS="solve --plot build/solve-race.png"
	@$(MAKE) --no-print-directory bench-race ARGS="elementwise --plot build/elementwise-race.png"
	@$(MAKE) --no-print-directory bench-sweeps
	@$(MAKE) --no-print-directory bench-frameworks
	@$(MAKE) --no-print-directory bench-masks
	@$(MAKE) --no-print-directory bench-models
	@$(MAKE) --no-print-directory bench-longformer
	@$(MAKE) --no-print-directory bench-quality
	@$(MAKE) --no-print-directory bench-extension

bench-kernels: .venv/has-oarlock .venv/has-test ## Time the kernels: share of peak, scaling, half precision
	.venv/bin/cmake --preset bench --log-level=WARNING
	.venv/bin/cmake --build build/bench
	build/bench/bench/kernels/oarlock_bench --benchmark_counters_tabular=true $(ARGS)
	.venv/bin/python bench/scaling.py
	.venv/bin/python bench/half_precision.py
	.venv/bin/python bench/drafts.py
	.venv/bin/python bench/chosen_pairs.py
	.venv/bin/python bench/chosen_memory.py

bench-sweeps: .venv/has-oarlock .venv/has-test ## Time the shapes between the races' (ARGS=linear, for one)
	.venv/bin/python bench/sweeps.py $(ARGS)

peers: .venv/has-build
	test -x "$(PEERS)/bin/python" || $(PYTHON) -m venv "$(PEERS)"
	$(PIP) --python "$(PEERS)/bin/python" install --group bench .

bench-race: peers ## Race the peers, which it installs in PEERS (ARGS=linear, for one)
	"$(PEERS)/bin/python" bench/race.py $(ARGS)

bench-frameworks: peers ## Time the race's cases through PyTorch and JAX (ARGS=linear, for one)
	"$(PEERS)/bin/python" bench/framework_race.py $(ARGS)

bench-graph-memory: peers ## Measure the graph layers' peak memory, beside PyTorch Geometric's
	"$(PEERS)/bin/python" bench/graph_memory.py $(ARGS)

bench-masks: peers ## Time making a mask from a rule, beside PyTorch's FlexAttention
	"$(PEERS)/bin/python" bench/flex_masks.py $(ARGS)

bench-models: peers ## Time whole models of transformers, beside PyTorch's attention
	"$(PEERS)/bin/python" bench/model_race.py $(ARGS)

bench-longformer: peers ## Time the attention layers of Longformer and LED, beside their own code
	"$(PEERS)/bin/python" bench/longformer_layers.py

bench-quality: peers ## Measure what each mode of linear does to two models' perplexity
	"$(PEERS)/bin/python" bench/linear_quality.py $(or $(ARGS),LICENSE)

bench-extension: peers ## Time building, loading and calling a user's operator, beside PyTorch's
	"$(PEERS)/bin/python" bench/extension_race.py $(ARGS)

clean: ## Remove what was built
	rm -rf build .venv compile_commands.json

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv
	$(PIP) install 'pip>=25.1'

.venv/has-%: pyproject.toml | .venv/pyvenv.cfg
	$(PIP) install --group $*
	@touch $@

.venv/has-oarlock: $(PACKAGE_SOURCES) .venv/has-build
	@echo "Building Oarlock, which takes a few minutes the first time."
	$(BUILD_PACKAGE) .
	@touch $@
