"""What only the compiled kernels show. The emulator runs the sources, so it cannot see a compiler's fault."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.paths import BUILD

pytestmark = pytest.mark.unsanitized

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\d\s+)?(\S+)\s*(.*?)\s*;")
REGISTER = re.compile(r"R(\d+)")


def find_cuobjdump():
    """The toolkit's, or the one that PyTorch brings with Triton."""
    triton = importlib.util.find_spec("triton")
    beside_triton = triton and Path(triton.origin).parent / "backends/nvidia/bin"
    return shutil.which("cuobjdump") or (beside_triton and shutil.which("cuobjdump", path=beside_triton))


def written(opcode, operands):
    """The registers that an instruction writes, as far as these checks need them."""
    first = REGISTER.fullmatch(operands[0])
    if not first or opcode.startswith(("ST", "RED.", "BAR")):
        return range(0)
    wide = (
        4
        if ".128" in opcode or opcode.startswith("LDSM")
        else 2
        if re.search(r"\.64|WIDE|CS2R", opcode)
        else 1
    )
    return range(int(first[1]), int(first[1]) + wide)


def last_writers(code, sources, index, register):
    """The opcodes that may have written the register last, before code[index]."""
    found, seen, pending = set(), set(), list(sources[index])
    while pending:
        at = pending.pop()
        if at in seen:
            continue
        seen.add(at)
        _, predicate, opcode, operands = code[at]
        writes = register in written(opcode, operands)
        if writes:
            found.add(opcode.split(".")[0])
        if predicate or not writes:
            pending += sources[at]
    return found


def faults(listing):
    """The two ways in which ptxas 13.0 has miscompiled valid uses of wgmma, without a warning."""
    code = [(int(a, 16), p, op, rest.split(", ")) for a, p, op, rest in INSTRUCTION.findall(listing)]
    places = {address: i for i, (address, *_) in enumerate(code)}
    sources = [[] for _ in range(len(code) + 1)]
    for i, (_, predicate, opcode, operands) in enumerate(code):
        if opcode.startswith("BRA"):
            sources[places[int(operands[-1], 16)]].append(i)
        if predicate or len(operands) > 1 or not opcode.startswith(("BRA", "EXIT")):
            sources[i + 1].append(i)

    for i, (address, _, opcode, operands) in enumerate(code):
        if "GMMA" not in opcode:
            continue
        if operands[0] == "RZ":  # It leaves an empty product in the place of one that it takes to be unused.
            yield f"{address:x}: a group of products has been dropped"
        elif fragment := REGISTER.fullmatch(operands[1]):
            # A left operand is loaded, or packed from floats. If it can be either, two share a register.
            for register in range(int(fragment[1]), int(fragment[1]) + 4):
                writers = last_writers(code, sources, i, register)
                if "F2FP" in writers and writers & {"LDG", "MOV", "IMAD"}:
                    yield f"{address:x}: R{register} comes from any of {sorted(writers)}"


def test_the_check_sees_both_faults():
    listing = """
        /*0000*/ LDG.E.128 R8, desc[UR4][R2.64] ;
        /*0010*/ HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0 ;
        /*0020*/ HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR12], RZ, !UPT ;
        /*0030*/ F2FP.BF16.F32.PACK_AB R9, R25, R24 ;
        /*0040*/ @P0 BRA 0x20 ;
    """
    assert [fault[:6] for fault in faults(listing)] == ["10: a ", "20: R9"]
    assert len(list(faults(listing.replace("@P0 BRA 0x20", "EXIT")))) == 1


def test_no_tensor_core_product_is_miscompiled():
    cuobjdump = find_cuobjdump()
    library = BUILD / "kernels/libskim.so"
    if not cuobjdump or b".nv_fatbin" not in library.read_bytes():
        pytest.skip("it needs cuobjdump and a build with CUDA")
    tools = {"NVDISASM_PATH": str(Path(cuobjdump).parent)}
    listing = subprocess.run(
        [cuobjdump, "-sass", library], env=tools, capture_output=True, text=True, check=True
    )
    kernels = [text.split("\n", 1) for text in listing.stdout.split("Function : ")[1:] if "GMMA" in text]
    assert kernels
    assert [f"{name} at {fault}" for name, code in kernels for fault in faults(code)] == []
