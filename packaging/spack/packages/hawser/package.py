"""Builds the checkout that holds this file: `spack repo add packaging/spack && spack install hawser`."""

from pathlib import Path

from spack.package import (  # type: ignore[import-not-found]
    Executable,
    Package,
    Prefix,
    Spec,
    depends_on,
    license,
    version,
)

CHECKOUT = Path(__file__).resolve().parents[4]


class Hawser(Package):  # type: ignore[misc]
    """A transport for MPI and PGAS programs, over shared memory, InfiniBand, RoCE and TCP."""

    homepage = git = CHECKOUT.as_uri()

    license("MIT OR Apache-2.0")
    version("main", branch="main")

    depends_on("c", type="build")
    depends_on("cmake", type="build")
    depends_on("gmake", type="build")
    depends_on("llvm+clang", type="build")
    depends_on("rust@1.94:", type="build")
    # Only for its headers: a program brings the libfabric that loads the provider.
    depends_on("libfabric@1.17:", type="build")

    def install(self, spec: Spec, prefix: Prefix) -> None:
        cargo = Executable("cargo")
        cargo.add_default_env("LIBCLANG_PATH", spec["llvm"].prefix.lib)
        cargo.add_default_env("BINDGEN_EXTRA_CLANG_ARGS", f"-I{spec['libfabric'].prefix.include}")
        # Spack has no package of uDAPL's headers, which the DAT provider needs.
        bindings = [f"hawser-bindings/{feature}" for feature in ("c", "fabric", "mpi", "verbs")]
        features = ",".join(["hawser-cli/verbs", *bindings])
        cargo("build", "--release", "--locked", "--no-default-features", "--features", features)
        Executable("scripts/install")("target/release", prefix)
