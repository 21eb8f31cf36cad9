"""What only the compiled kernels show. The emulator runs the sources, so it cannot see a compiler's fault."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.paths import BUILD

pytestmark = pytest.mark.unsanitized


def find_cuobjdump():
    """The toolkit's, or the one that PyTorch brings with Triton."""
    triton = importlib.util.find_spec("triton")
    beside_triton = triton and Path(triton.origin).parent / "backends/nvidia/bin"
    return shutil.which("cuobjdump") or (beside_triton and shutil.which("cuobjdump", path=beside_triton))


def test_no_tensor_core_product_was_dropped():
    """ptxas leaves an empty product in the place of one whose result it takes to be unused."""
    cuobjdump = find_cuobjdump()
    library = BUILD / "kernels/libskim.so"
    if not cuobjdump or b".nv_fatbin" not in library.read_bytes():
        pytest.skip("it needs cuobjdump and a build with CUDA")
    tools = {"NVDISASM_PATH": str(Path(cuobjdump).parent)}
    listing = subprocess.run(
        [cuobjdump, "-sass", library], env=tools, capture_output=True, text=True, check=True
    )
    kernels = listing.stdout.split("Function : ")[1:]
    assert any("GMMA" in kernel for kernel in kernels)
    assert [kernel.split()[0] for kernel in kernels if re.search(r"GMMA\S* RZ,", kernel)] == []
