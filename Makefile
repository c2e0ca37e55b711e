# make           build the command and the library
# make install   install them under PREFIX, staged in DESTDIR if that is set
# make uninstall remove them from PREFIX
# make deb       build a Debian package in target/
# make demo      run an MPI program over Hawser and over Open MPI's own transport
# make test      run every test, those of verbs on Soft-RoCE unless the machine has an RDMA device
# make bench     race Hawser against the MPI transports that are installed, and draw the results
# make lint      check formatting, lints and documentation
#
# Each first installs the Debian packages that it needs and the machine lacks.

PREFIX ?= /usr/local
CARGO_TARGET_DIR ?= target
# Paths reach the recipes through the environment, so spaces and quotes in them are harmless.
export PREFIX DESTDIR CARGO_TARGET_DIR

.PHONY: build install uninstall deb demo test bench lint
.NOTPARALLEL:

build: setup-build
	cargo build --release --locked -p hawser-cli -p hawser-bindings -p hawser-mpi

# `sudo make install` seldom finds cargo, and then installs what `make` built.
install: $(if $(and $(SUDO_USER),$(shell command -v cargo >/dev/null || echo absent)),,build)
	@scripts/install "$$CARGO_TARGET_DIR/release" "$$PREFIX"

uninstall:
	@scripts/uninstall "$$PREFIX"

deb: setup-deb build
	@scripts/deb "$$CARGO_TARGET_DIR/release" "$$CARGO_TARGET_DIR"

# It builds only what an MPI job on one host needs. Its results get a folder of their own, so that they cannot be
# installed by mistake, but `make build` reuses its dependencies.
demo: setup-demo
	CARGO_BUILD_BUILD_DIR="$$CARGO_TARGET_DIR" cargo build --release --locked --target-dir "$$CARGO_TARGET_DIR/demo-build" \
		-p hawser-cli -p hawser-bindings -p hawser-mpi --no-default-features --features hawser-bindings/mpi
	@DESTDIR= scripts/install "$$CARGO_TARGET_DIR/demo-build/release" "$$CARGO_TARGET_DIR/demo"
	@scripts/demo "$$CARGO_TARGET_DIR/demo"

# The MPI tests run the release build, as users do. Loom replaces the atomics, so it needs a build of its own.
# Each of the first two builds leaves a core idle for long, so they run side by side.
test: setup-test
	$(MAKE) build & cargo test --locked --workspace --tests --no-run && wait $$!
	cargo test --locked --workspace --tests
	cargo test --locked --workspace --doc
	RUSTFLAGS="--cfg loom" CARGO_PROFILE_DEV_OPT_LEVEL=0 \
		cargo test --locked --target-dir "$$CARGO_TARGET_DIR/loom" -p dapl-core --no-default-features --lib loom
	scripts/test-verbs

bench: setup-bench build
	@DESTDIR= scripts/install "$$CARGO_TARGET_DIR/release" "$$CARGO_TARGET_DIR/bench"
	@scripts/bench "$$CARGO_TARGET_DIR/bench"

lint: setup-lint
	scripts/lint

setup-%:
	@scripts/setup $*
