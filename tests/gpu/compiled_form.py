"""Reads from a compiled kernel what decides its speed: its resources, and the instructions of its main loops."""

import re
import subprocess
import tempfile

_MATRIX_INSTRUCTION = r"\b(?:wgmma\.mma_async|mma\.sync)\S*"


def read_resource_usage(binary):
    """For each kernel in a cubin or a library: its registers (REG) and its bytes of STACK, LOCAL and SHARED memory."""
    import triton

    report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary], text=True)
    lines = [line for line in report.splitlines() if "REG:" in line]
    return [{name: int(amount) for name, amount in re.findall(r"(\w+):(\d+)", line)} for line in lines]


def _find_main_loops(ptx):
    """The bodies of the innermost loops that hold a matrix instruction."""
    labels = {match[1]: match.end() for match in re.finditer(r"^(\$L__\w+):", ptx, re.MULTILINE)}
    loops = [(labels[jump[1]], jump.start()) for jump in re.finditer(r"\bbra(?:\.uni)?\s+(\$L__\w+)", ptx)]
    loops = [(start, end) for start, end in loops if re.search(_MATRIX_INSTRUCTION, ptx[start:end])]
    return [ptx[a:b] for a, b in loops if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in loops)]


def _describe_loop(body):
    products = re.findall(_MATRIX_INSTRUCTION, body)
    return {
        "products": len(products),
        "instructions": sorted({instruction.split(".")[0] for instruction in products}),
        "operands": sorted({re.search(r"\.f32\.(\w+)\.", instruction)[1] for instruction in products}),
        "copy_bytes": sorted({int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\S*\s.*?\],.*?\], (\w+)", body)}),
        "plain_loads": len(re.findall(r"\bld\.global", body)),
        "conversions": len(re.findall(r"\bcvt\.\S*f(?:16|32|64)", body)),
        "branches": len(re.findall(r"\bbra\b", body)),
    }


def _count_masked_operands(ttir):
    """Loads of a two-dimensional 16-bit tile that have a mask."""
    return len(re.findall(r"tt\.load %[\w#]+, .*tensor<\d+x\d+x!tt\.ptr<b?f16>>", ttir))


def describe_kernel(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        (used,) = read_resource_usage(file.name)
    ptx = compiled.asm["ptx"]
    return {
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        "shared": compiled.metadata.shared,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "16-byte accesses": [len(re.findall(rf"{kind}\.global\S*\.v4\.b32", ptx)) for kind in ("ld", "st")],
        "tensor_cores": bool(re.search(_MATRIX_INSTRUCTION, ptx)),
        "masked_operands": _count_masked_operands(compiled.asm["ttir"]),
        "main_loops": [_describe_loop(body) for body in _find_main_loops(ptx)],
    }
