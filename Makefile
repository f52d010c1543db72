# Each target installs what it needs on Debian or Ubuntu. CMake does the building.

MODEL ?= hf:HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
# A compiler may take 2 GiB.
JOBS ?= $(shell awk -v cores=$$(nproc) '/MemAvailable/ { fit = int($$2 / 2^21) + 1; print fit < cores ? fit : cores }' /proc/meminfo)
CMAKE_FLAGS ?=

# Lets checkouts in different folders share compiled objects.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := true

configure = cmake -S . -B build -G Ninja $(CMAKE_FLAGS)

.PHONY: build demo test-build test lint format clean
.NOTPARALLEL:

build:
	@tools/install-packages build
	@test -f build/build.ninja -a -z "$(CMAKE_FLAGS)" || $(configure) -DLOCKSTEP_TESTS=OFF
	ninja -C build -j $(JOBS) lockstep

demo: build
	build/bin/lockstep run $(MODEL) "$(PROMPT)"

test-build:
	@tools/install-packages build test
	$(configure) -DLOCKSTEP_TESTS=ON
	ninja -C build -j $(JOBS)

# Both runners run even if the first fails. Verbose ctest shows which tests were skipped, and why.
test: test-build .venv/installed
	GTEST_BRIEF=1 ctest --test-dir build --verbose --parallel $(JOBS); status=$$?; \
	.venv/bin/pytest && exit $$status

lint: .venv/installed
	@tools/install-packages test lint
	$(configure) -DLOCKSTEP_TESTS=ON
	.venv/bin/python tools/lint.py --jobs $(JOBS)

format: .venv/installed
	@tools/install-packages lint
	.venv/bin/python tools/lint.py --format

clean:
	rm -rf build .venv

.venv/installed: tools/requirements.txt
	@tools/install-packages build
	python3 -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@
