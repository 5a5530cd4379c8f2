PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc -type f)

.PHONY: setup demo test lint bench sweep sanitize gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml setup.py $(NATIVE_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[train,images,dev]"
	touch $@

demo: setup
	$(BIN)/pdavi-fast demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror $(shell find csrc tests -name "*.h" -o -name "*.cpp" -o -name "*.cu")
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	mkdir -p build
	$(BIN)/pytest bench/test_kernels.py --benchmark-json build/bench.json --benchmark-columns median,iqr,rounds
	$(BIN)/python -m bench.report build/bench.json
	$(BIN)/python -m bench.families

sweep: setup
	$(BIN)/python -m bench.sweep
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 $(BIN)/python -m bench.sweep
	$(BIN)/python -m bench.report

# The operation tests on a copy of the package whose CPU kernels are built with AddressSanitizer and UBSan.
sanitize: setup
	CMAKE_ARGS="-DPDAVI_SANITIZE=ON -DPDAVI_CUDA=OFF" $(BIN)/python setup.py --quiet build --build-base build/sanitize \
		--build-lib build/sanitize/lib
	cd build/sanitize/lib && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		$(CURDIR)/$(BIN)/python -m pytest $(CURDIR)/tests/ops -k cpu- --capture sys -o "pythonpath=$$PWD $(CURDIR)"

# Does not go through setup, so that it works with no network.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m bench.gpu_check
