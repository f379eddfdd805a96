"""Static checks of PTX and sm_90 SASS for hazards of asynchronous MMAs and of PDL."""

import re

LINE_PATTERN = re.compile(
    r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+ )?(\S+) ?([^;]*);", re.MULTILINE
)


def is_proxy_fence_missing(ptx):
    """Return whether `ptx` has cp.async and asynchronous MMAs, but no proxy fence between them.

    cp.async writes through the generic proxy and the MMAs read through the async proxy, so a wait
    is not enough. A third warp may fence between its wait for the copies and its arrival.
    """
    patterns = dict(
        c=r"cp\.async\.c[ag]",
        f=r"fence\.proxy\.async",
        m=r"(?:wgmma|tcgen05)\.mma",
        w=r"mbarrier\.try_wait",
        a=r"mbarrier\.arrive",
    )
    event_pattern = "|".join(f"(?P<{name}>{pattern})" for name, pattern in patterns.items())
    events = "".join(match.lastgroup for match in re.finditer(event_pattern, ptx))
    fenced_order = "c.*f.*m" if re.search("c.*m", events) else "wfa"
    return "c" in events and "m" in events and not re.search(fenced_order, events)


def find_access_before_pdl_wait(ptx):
    """Return the first access to global memory that precedes the PDL wait in `ptx`, if any."""
    prologue, wait, _ = ptx.partition("griddepcontrol.wait")
    match = re.search(r"\b(ld|st|atom|cp\.async)\S*\.global\S*", prologue)
    return match[0] if wait and match else None


def has_serialized_mmas(sass):
    """Return whether `sass` waits after every MMA, as ptxas silently does if short of registers."""
    return sass.count("WARPGROUP.DEPBAR") >= sass.count("HGMMA")


def _get_written_registers(opcode, operands):
    destination = re.match(r"(?:P\w+, )?R(\d+)\b", operands)
    if not destination or opcode.startswith(("HGMMA", "WARPSYNC", "RET")):
        return set()
    wide = re.search(r"\.(64|WIDE)\b|^CS2R|^LDSM.*\.2$", opcode)
    num_registers = 4 if re.search(r"\.128\b|^LDSM.*\.4$", opcode) else 2 if wide else 1
    return set(range(int(destination[1]), int(destination[1]) + num_registers))


def find_operand_overwrites(sass):
    """Return the instructions that, on some path, write a register that an MMA in flight reads.

    ptxas before 13.3 is known to do this to operand A in some kernels.
    """
    lines = LINE_PATTERN.findall(sass)
    labels = {line[0]: index for index, line in enumerate(lines) if line[0]}
    overwrites, visited, worklist = (
        set(),
        set(),
        [(0, (frozenset(),))],
    )  # the last group is still open
    while worklist:
        index, groups = state = worklist.pop()
        if state in visited or index == len(lines):
            continue
        visited.add(state)
        _, predicate, opcode, operands = lines[index]
        if _get_written_registers(opcode, operands) & frozenset().union(*groups):
            overwrites.add(f"{opcode} {operands}")
        if opcode.startswith("HGMMA"):
            operand_a = re.match(r"R\w+, R(\d+)", operands)
            read_registers = range(int(operand_a[1]), int(operand_a[1]) + 4) if operand_a else ()
            groups = (
                *groups[-8:-1],
                groups[-1].union(read_registers),
                *[frozenset()] * ("gsb0" in operands),
            )
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        if opcode.startswith("BRA"):
            worklist.append((labels[re.search(r"\.L\w+", operands)[0]], groups))
        if predicate or "," in operands or not opcode.startswith(("BRA", "EXIT")):
            worklist.append((index + 1, groups))
    return sorted(overwrites)


def count_code_bytes(sass):
    return 16 * sum(not label for label, *_ in LINE_PATTERN.findall(sass))
