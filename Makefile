# Each target installs what it needs on Debian or Ubuntu. CMake does the building.

MODEL ?= hf:HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
# A compiler may take 2 GiB.
JOBS ?= $(shell awk -v cores=$$(nproc) '/MemAvailable/ { fit = int($$2 / 2^21) + 1; print fit < cores ? fit : cores }' /proc/meminfo)
CMAKE_FLAGS ?=
# The GPUs to compile for, such as 86,90 or all. docs/guide/install.md has the defaults.
GPUS ?=
PREFIX ?= /usr/local
# Set to 1, it makes a missing GPU fail `make test`.
REQUIRE_GPU ?=

# Lets checkouts in different folders share compiled objects.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := true

cached = $(shell sed -n 's/^$(1):[A-Z]*=//p' build/CMakeCache.txt 2>/dev/null)
# The build folder remembers GPUS, except for the choice that `make demo` made for itself.
gpus = $(or $(GPUS),$(patsubst present,auto,$(call cached,LOCKSTEP_GPUS)),auto)
configure = cmake -S . -B build -G Ninja -DLOCKSTEP_GPUS="$(gpus)" $(CMAKE_FLAGS)
is_configured = test -f build/build.ninja -a -z "$(CMAKE_FLAGS)" -a "$(gpus)" = "$(call cached,LOCKSTEP_GPUS)"

.PHONY: build demo install package test-build test test-gpu test-release lint format clean
.NOTPARALLEL:

build:
	@tools/install-packages build
	@$(is_configured) || $(configure) -DLOCKSTEP_TESTS=OFF
	ninja -C build -j $(JOBS) lockstep lockstep_library

demo: gpus = $(or $(GPUS),$(call cached,LOCKSTEP_GPUS),present)
demo: build
	build/bin/lockstep run $(MODEL) "$(PROMPT)"

# A build for the tests may lack targets that an installed program needs.
install: is_configured += -a "$(call cached,LOCKSTEP_TESTS)" = OFF
install: build
	cmake --install build --strip --prefix $(PREFIX)

# The wheel is a second build, which ccache serves from the first if the compiler has the same name in both.
# auditwheel tags it with the oldest manylinux that has the symbols it uses.
package: name = $$(build/bin/lockstep --version | tr ' ' -)-linux-$$(uname -m)
package: gpus = $(or $(GPUS),all)
package: build .venv/installed
	rm -rf dist
	cmake --install build --strip --prefix dist/$(name) >/dev/null
	tar --create --gzip --remove-files --owner=0 --group=0 --file dist/$(name).tar.gz --directory dist $(name)
	CXX=$${CXX:-c++} python3 -m pip wheel --no-deps --wheel-dir dist/untagged --config-settings=build.tool-args=-j$(JOBS) \
	  --config-settings=cmake.define.LOCKSTEP_GPUS="$(gpus)" .
	PATH="$(CURDIR)/.venv/bin:$$PATH" auditwheel repair --wheel-dir dist dist/untagged/*.whl
	rm -r dist/untagged

test-build:
	@tools/install-packages build test
	$(configure) -DLOCKSTEP_TESTS=ON
	ninja -C build -j $(JOBS)

# Both runners run even if the first fails. Verbose ctest shows which tests were skipped, and why.
test: test-build .venv/installed
	GTEST_BRIEF=1 ctest --test-dir build --verbose --parallel $(JOBS); status=$$?; \
	.venv/bin/pytest $(if $(filter-out 0,$(REQUIRE_GPU)),--require-gpu) && exit $$status

test-gpu: test-build .venv/installed
	PATH="$(CURDIR)/.venv/bin:$$PATH" tools/test-gpu

# Too slow for every change: the packages, Ray, the trainers, the coding agents and the deployment files.
test-release: package test-build .venv/installed .venv-trainers/installed
	@tools/install-packages release
	.venv/bin/pip install --quiet --no-compile --disable-pip-version-check --requirement tests/release/requirements.txt
	.venv/bin/pytest tests/release

lint: .venv/installed
	@tools/install-packages test lint
	$(configure) -DLOCKSTEP_TESTS=ON
	.venv/bin/python tools/lint.py --jobs $(JOBS)

format: .venv/installed
	@tools/install-packages lint
	.venv/bin/python tools/lint.py --format

clean:
	rm -rf build build-wheel dist .venv .venv-trainers

.venv/installed: tools/requirements.txt
	@tools/install-packages build
	python3 -m venv .venv
	.venv/bin/pip install --quiet --no-compile --disable-pip-version-check --requirement $<
	@touch $@

.venv-trainers/installed: tests/release/trainers.txt
	@tools/install-packages build
	python3 -m venv .venv-trainers
	.venv-trainers/bin/pip install --quiet --no-compile --disable-pip-version-check --requirement $<
	@touch $@
