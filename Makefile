PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
CXX_SOURCES := $(shell find kernels/csrc tests benchmarks -name '*.cpp' -o -name '*.h')

# Ray brings HAProxy only on Linux. Elsewhere the same settings run behind Serve's own proxy.
CONFIG := $(if $(filter Linux,$(shell uname -s)),serve_config.yaml,build/serve_config.yaml)

export PATH := $(BIN):$(PATH)

.PHONY: serve test setup lint benchmarks test-cuda test-gpu test-cluster test-dashboards test-clients test-sanitized test-emulated

serve: $(INSTALLED) $(CONFIG)
	$(BIN)/tokenlift serve --config $(CONFIG)

# The tests that start no server run two at once.
WITHOUT_SERVERS := tests/engine tests/kernels tests/models tests/planner tests/scheduling tests/text
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest $(WITHOUT_SERVERS) -n 2 --dist worksteal
	$(BIN)/pytest $(addprefix --ignore ,$(WITHOUT_SERVERS))

# The CUDA back end without a GPU: Triton's interpreter and its compiler. Needs Linux.
# The interpreter uses one core, so two tests run at once. The one that starts Ray runs alone.
test-cuda: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/cuda -n 2 --dist worksteal --ignore tests/cuda/test_serving.py
	$(BIN)/pytest tests/cuda/test_serving.py

# The same tests on a real GPU, in bfloat16 too. Needs a CUDA build of torch.
test-gpu: $(INSTALLED)
	TOKENLIFT_TEST_GPU=1 OMP_NUM_THREADS=1 $(BIN)/pytest tests/cuda -n 4 --dist worksteal

# Starts, stops, faults, autoscaling and a soak, on real Ray clusters. Needs redis-server.
test-cluster: $(INSTALLED)
	$(BIN)/pytest tests/cluster

# The console in a browser, and cluster/monitoring/ in Prometheus. Needs chromium and prometheus.
test-dashboards: $(INSTALLED)
	$(BIN)/pytest tests/dashboards

# Other projects' clients against a real server. They get environments of their own. Needs npm.
test-clients: $(INSTALLED) build/clients/.installed build/agents/.installed
	$(BIN)/pytest tests/clients

build/clients/.installed: tests/clients/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install torch==2.13.0
	$(@D)/bin/pip install -r $<
	touch $@

build/agents/.installed: tests/clients/agents.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -r $<
	npm install --prefix $(@D) @openai/codex@0.177
	touch $@

# The figures of docs/performance.md, one measurement at a time. It takes about 100 minutes, on an
# otherwise idle machine. Needs Linux, perf and chromium. A failure doesn't stop the rest.
BENCHMARKS ?= speed comparison accuracy speculation steering overload large_requests faults overhead simulated_gpu
benchmarks: $(INSTALLED)
	@failed=; for name in $(BENCHMARKS); do \
		$(BIN)/python benchmarks/$$name.py || failed="$$failed $$name"; \
	done; test -z "$$failed" || { echo "Measurements failed in:$$failed" >&2; exit 1; }

setup: $(INSTALLED)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

$(INSTALLED): pyproject.toml CMakeLists.txt $(filter kernels/%,$(CXX_SOURCES))
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tokenlift needs Python 3.11 or later: pass one as PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install -e '.[dev]'
	touch $@

build/serve_config.yaml: serve_config.yaml
	mkdir -p build
	sed '/# Linux only/d' $< > $@

# Configures and builds $(1) under build/, with warnings as errors and the options $(2).
cmake = $(BIN)/cmake -S . -B build/$(1) --log-level=WARNING -DTOKENLIFT_WERROR=ON $(2) \
	&& $(BIN)/cmake --build build/$(1) --parallel 2

# The kernels' tests under ASan and UBSan. Needs Linux and GCC.
test-sanitized: $(INSTALLED)
	$(call cmake,sanitized,-DTOKENLIFT_SANITIZE=ON -DCMAKE_BUILD_TYPE=Debug \
		-DPython_EXECUTABLE=$(BIN)/python -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir))
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -p tests.sanitized --capture=sys tests/kernels

# NEON, and the choice of kernels on older processors. Needs x86-64 Linux, qemu-user and
# g++-aarch64-linux-gnu.
ISA_CHECK := -DTOKENLIFT_ISA_CHECK=ON -DCMAKE_BUILD_TYPE=Release -DCMAKE_EXE_LINKER_FLAGS=-static
test-emulated: $(INSTALLED)
	$(call cmake,aarch64,$(ISA_CHECK) -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
	qemu-aarch64 -cpu max build/aarch64/isa_check neon+dotprod
	qemu-aarch64 -cpu cortex-a72 build/aarch64/isa_check neon
	$(call cmake,x86_64,$(ISA_CHECK))
	qemu-x86_64 -cpu max,-avx512f build/x86_64/isa_check avx2
	qemu-x86_64 -cpu Nehalem build/x86_64/isa_check portable
