# make           build the command and the library
# make install   install them under PREFIX, staged in DESTDIR if that is set
# make demo      run an MPI program over Hawser and over Open MPI's own transport
# make test      run every test
# make lint      check formatting, lints and documentation

PREFIX ?= /usr/local
CARGO_TARGET_DIR ?= target
# Paths reach the recipes through the environment, so spaces and quotes in them are harmless.
export PREFIX DESTDIR CARGO_TARGET_DIR

.PHONY: build install
.NOTPARALLEL:

build:
	cargo build --release --locked -p hawser-cli -p hawser-bindings

# `sudo make install` seldom finds cargo, and then installs what `make` built.
install: $(if $(shell command -v cargo),build)
	@scripts/install "$$CARGO_TARGET_DIR/release" "$$PREFIX"
