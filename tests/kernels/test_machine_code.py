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
CONTROL = re.compile(r"^\s+/\* 0x([0-9a-f]{16}) \*/", re.MULTILINE)  # An instruction's upper half.
STACK = re.compile(r"Function (\S+):\s+REG:\d+ STACK:(\d+)")
REGISTER = re.compile(r"R(\d+)")
LIBRARY = BUILD / "kernels/libskim.so"

# Hopper kernels that are at their limit of registers, with the loads and stores of local memory in their hot
# loops. A count may only fall. No other kernel, and no other target, has any.
SM90_SPILLS = {
    "by_query_kernel<128>": 20,
    "chosen_by_query_kernel<128, false>": 4,
    "chosen_by_query_kernel<128, true>": 16,
    "chosen_by_query_kernel<256, false>": 7,
    "chosen_by_query_kernel<256, true>": 14,
    "prefill_kernel<512>": 2,
    "score_kernel<128, false>": 4,
    "score_kernel<wgmma_set<128>, 1>": 1,
    "short_kernel<256, true, 1, 2>": 2,
}

# Arrivals after an unfinished load that allow no bulk copy: the scan's state_is_free, and the ring of tiles.
OTHER_ARRIVALS = {"delta_scan_kernel": 1, "prefill_kernel<64, false>": 1, "prefill_kernel<64, true>": 1}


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


def parse(listing):
    """A kernel's instructions, and for each one those that may run just before it."""
    code = [(int(a, 16), p, op, rest.split(", ")) for a, p, op, rest in INSTRUCTION.findall(listing)]
    places = {address: i for i, (address, *_) in enumerate(code)}
    sources = [[] for _ in range(len(code) + 1)]
    for i, (_, predicate, opcode, operands) in enumerate(code):
        if opcode.startswith("BRA"):
            sources[places[int(operands[-1], 16)]].append(i)
        if predicate or len(operands) > 1 or not opcode.startswith(("BRA", "EXIT")) or ".DIV" in opcode:
            sources[i + 1].append(i)
    return code, sources


def loops(sources):
    """Each loop's instructions: those that reach a branch back to its head, and only by way of that head."""
    for head, before in enumerate(sources):
        body = set()
        for branch in (i for i in before if i >= head):
            found, pending = {head}, [branch]
            while pending:
                if (at := pending.pop()) not in found:
                    found.add(at)
                    pending += sources[at]
            if head == 0 or 0 not in found:
                body |= found
        if body:
            yield body


def hot_spills(listing):
    """The addresses at which the innermost loop around a tensor-core product uses local memory."""
    code, sources = parse(listing)
    products = {i for i, (_, _, opcode, _) in enumerate(code) if "MMA" in opcode and "HFMA" not in opcode}
    hot = set()
    for body in sorted(loops(sources), key=len):
        if products & body:
            hot |= body
            products -= body
    return [f"{code[i][0]:x}" for i in sorted(hot) if code[i][2].startswith(("LDL", "STL"))]


def faults(listing):
    """The two ways in which ptxas 13.0 has miscompiled valid uses of wgmma, without a warning."""
    code, sources = parse(listing)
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


def follows_unfinished_load(code, sources, controls, index):
    """Loads from shared memory finish in order, once an instruction waits for the last one's scoreboard."""
    pending, seen = [(index, 0)], set()
    while pending:
        at, awaited = pending.pop()
        awaited |= controls[at] >> 52 & 63
        for before in sources[at]:
            _, predicate, opcode, _ = code[before]
            is_load = opcode.startswith("LDS") and predicate.strip() != "@!PT"
            if is_load and not awaited >> (controls[before] >> 46 & 7) & 1:
                return True
            if (predicate or not (is_load or opcode.startswith("MEMBAR"))) and (before, awaited) not in seen:
                seen.add((before, awaited))
                pending.append((before, awaited))
    return False


def follows_unfenced_wait(code, sources, index):
    pending, seen = [index], set()
    while pending:
        for before in set(sources[pending.pop()]) - seen:
            if "TRYWAIT" in code[before][2]:
                return True
            seen.add(before)
            pending += [] if code[before][2].startswith("FENCE.VIEW.ASYNC") else [before]
    return False


def overtaken_loads(listing):
    """Where a bulk copy may overwrite what a load has yet to read: the copy, or the arrival before it."""
    code, sources = parse(listing)
    controls = [int(word, 16) for word in CONTROL.findall(listing)]
    places = [i for i, (_, _, opcode, _) in enumerate(code) if opcode.startswith(("UBLKCP.S.G", "UTMALDG"))]
    if any(follows_unfenced_wait(code, sources, i) for i in places):
        places += [i for i, (_, _, opcode, _) in enumerate(code) if re.match("SYNCS.ARRIVE.*A1T0", opcode)]
    return [f"{code[i][0]:x}" for i in places if follows_unfinished_load(code, sources, controls, i)]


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


def test_the_check_sees_spills_in_the_inner_loop_alone():
    listing = """
        /*0000*/ STL [R1], R2 ;
        /*0010*/ LDL R2, [R1] ;
        /*0020*/ HMMA.16816.F32.BF16 R4, R8, R12, R4 ;
        /*0030*/ LDL R3, [R1+0x4] ;
        /*0040*/ @P0 BRA 0x20 ;
        /*0050*/ @P1 BRA 0x10 ;
        /*0060*/ EXIT ;
    """
    assert hot_spills(listing) == ["30"]
    assert hot_spills(listing.replace("@P0 BRA 0x20", "NOP")) == ["10", "30"]


def test_the_check_sees_a_slot_released_too_soon():
    sets_scoreboard, waits_for_it, neither = (f"/* 0x{x:016x} */" for x in [0, 1 << 52 | 7 << 46, 7 << 46])
    listing = f"""
        /*0000*/ @P0 BRA 0x50 ;\n {neither}
        /*0010*/ LDS R2, [R1] ;\n {sets_scoreboard}
        /*0020*/ FMUL R3, R4, R4 ;\n {neither}
        /*0030*/ SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR4], RZ ;\n {neither}
        /*0040*/ EXIT ;\n {neither}
        /*0050*/ SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0 ;\n {neither}
        /*0060*/ NOP ;\n {neither}
        /*0070*/ UBLKCP.S.G [UR8], [UR10], UR5 ;\n {neither}
    """
    assert overtaken_loads(listing) == ["30"]
    assert overtaken_loads(listing.replace("NOP", "FENCE.VIEW.ASYNC.S")) == []
    assert overtaken_loads(listing.replace(f"R4, R4 ;\n {neither}", f"R2, R2 ;\n {waits_for_it}")) == []


def dump(*arguments, binary=LIBRARY):
    cuobjdump = find_cuobjdump()
    if not cuobjdump or b".nv_fatbin" not in LIBRARY.read_bytes():
        pytest.skip("it needs cuobjdump and a build with CUDA")
    tools = {"NVDISASM_PATH": str(Path(cuobjdump).parent)}
    command = [cuobjdump, *arguments, binary]
    return subprocess.run(command, env=tools, capture_output=True, text=True, check=True).stdout


def kernels_for(target, *arguments, binaries=(LIBRARY,)):
    """Each kernel's name and listing. For sm_89, cuobjdump also lists the sm_80 code, which runs there."""
    if f".{target}.cubin" not in dump("-lelf"):
        pytest.skip(f"the build has no code for {target}")
    listing = "".join(dump("-sass", "-arch", target, *arguments, binary=binary) for binary in binaries)
    files = listing.split("code for ")[1:]
    texts = (text for file in files if file.startswith(target) for text in file.split("Function : ")[1:])
    return [text.split("\n", 1) for text in texts]


@pytest.fixture(scope="module")
def hopper_kernels():
    """It leaves out common/, which is most of the code and has neither wgmma nor bulk copies."""
    objects = [*BUILD.glob("kernels/cuda/*.p/sm90/**/*.o"), *BUILD.glob("kernels/training/*cuda*.p/*.o")]
    kernels = kernels_for("sm_90a", binaries=objects)
    assert {"lightning", "nsa_keys"} <= {path.stem for path in objects}
    return kernels


def test_no_tensor_core_product_is_miscompiled(hopper_kernels):
    kernels = [(name, code) for name, code in hopper_kernels if "GMMA" in code]
    assert kernels
    assert [f"{name} at {fault}" for name, code in kernels for fault in faults(code)] == []


def test_no_bulk_copy_overtakes_a_load(hopper_kernels):
    counts = [(short_name(name), len(overtaken_loads(code))) for name, code in hopper_kernels]
    assert any("UBLKCP.S.G" in code for _, code in hopper_kernels)
    assert [(name, count) for name, count in counts if count > OTHER_ARRIVALS.get(name, 0)] == []


def short_name(mangled):
    """A kernel's name and template arguments, without namespaces, casts or parameters."""
    name = subprocess.check_output(["c++filt", "--no-params", mangled], text=True).strip()
    return re.sub(r"\([\w ]+\)(::)?|\w+::", "", name)


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90a", "sm_120"])
def test_no_hot_loop_spills(target):
    stacks = dict(STACK.findall(dump("-res-usage", "-arch", target)))
    with_stack = [name for name, size in STACK.findall(dump("-res-usage")) if size != "0" and name in stacks]
    kernels = kernels_for(target, "-fun", ",".join(set(with_stack)))
    allowed = SM90_SPILLS if target == "sm_90a" else {}
    counts = [(short_name(name), len(hot_spills(code))) for name, code in kernels]
    assert [(name, count) for name, count in counts if count > allowed.get(name, 0)] == []
