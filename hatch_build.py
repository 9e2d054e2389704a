"""Build hook that compiles the CPU kernels. Without them the package still installs and runs."""

import os
import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = Path("server/foredraft/llama/kernels")


class KernelsHook(BuildHookInterface):  # type: ignore[type-arg]
    """Leaves the library beside its loader, which is where an editable install looks too."""

    def dependencies(self) -> list[str]:
        builder = self._builder()
        return [builder["ZIG"]] if self.target_name == "wheel" and builder["needs_zig"]() else []

    def _builder(self) -> dict[str, Any]:
        return runpy.run_path(str(Path(self.root) / KERNELS / "build.py"))

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Compile the library and, for a wheel, ship it under this platform's tag."""
        if self.target_name != "wheel":
            return
        builder = self._builder()
        library = builder["LIBRARY"]
        try:
            builder["build"]()
        except (builder["BuildError"], OSError) as error:
            if (
                os.environ.get("FOREDRAFT_REQUIRE_KERNELS")
                and not builder["unsupported_platform"]()
            ):
                raise
            self.app.display_warning(f"Foredraft will use llama.cpp's stock kernels: {error}")
            return
        if version == "standard":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["tag"] = f"py3-none-{platform}"
            build_data["pure_python"] = False
            build_data["force_include"][str(library)] = f"foredraft/llama/kernels/{library.name}"
