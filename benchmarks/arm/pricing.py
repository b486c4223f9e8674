"""Turns a report from trace.c into cycles, by llvm-mca's model of a core's pipelines."""

import json
import re
import subprocess
from collections import Counter
from typing import NamedTuple

MB = 2**20
SHARE = 0.998  # of the instructions are priced, and the rarest cost the mean of those


class Core(NamedTuple):
    qemu: str
    llvm: str
    cache: int  # the last level's bytes
    bandwidth: float  # bytes to or from memory in a cycle


# The first two have the memory of a Raspberry Pi 5 and 4. That of the others is assumed.
CORES = {
    "cortex-a76": Core("cortex-a76", "neoverse-n1", 2 * MB, 10),  # LLVM knows only its twin
    "cortex-a72": Core("cortex-a72", "cortex-a72", MB, 3.1),
    "neoverse-n2": Core("max,sve=off,sme=off", "neoverse-n2", 8 * MB, 16),
    "cortex-a55": Core("cortex-a76", "cortex-a55", MB // 2, 2),  # the same instructions
    "cortex-a53": Core("cortex-a53", "cortex-a53", MB // 2, 1.7),
}


def llvm(tool, text, *options):
    command = [f"llvm-{tool}-19", *options]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def assembly(words):
    """Each instruction's text, by its encoding. A call becomes a nop: its callee is counted."""
    words = list(words)
    source = "\n".join(" ".join(map(hex, word.to_bytes(4, "little"))) for word in words)
    listing = llvm("mc", source, "--disassemble", "-triple=aarch64", "-mattr=+all")
    texts = re.findall(r"^\t([a-z][^/\n]*)", listing, re.MULTILINE)
    calls = ("bl", "blr", "svc")
    return {
        word: "nop" if text.split()[0] in calls else text.strip()
        for word, text in zip(words, texts, strict=True)
    }


def block_cycles(blocks, core):
    """A whole loop waits for its own results. Any other block overlaps with its neighbours."""
    texts = assembly({word for block in blocks for word in block})
    source = "".join(
        f"# LLVM-MCA-BEGIN\n{'\n'.join(map(texts.get, block))}\n# LLVM-MCA-END\n"
        for block in blocks
    )
    options = (
        f"-mtriple=aarch64 -mcpu={core.llvm} -mattr=+lse -iterations=60 -json -all-views=0 "
        "-summary-view -skip-unsupported-instructions=lack-sched"
    )
    regions = json.loads(llvm("mca", source, *options.split()))["CodeRegions"]
    for block, region in zip(blocks, regions, strict=True):
        view = region["SummaryView"]
        is_loop = texts[block[-1]].endswith(f"#{4 - 4 * len(block)}")
        yield view["TotalCycles"] / view["Iterations"] if is_loop else view["BlockRThroughput"]


def cycles(report, core):
    moved, *lines = report.splitlines()
    executed = Counter()  # instructions, by the block that they are in
    for runs, *words in map(str.split, lines):
        executed[tuple(int(word, 16) for word in words)] += int(runs) * len(words)
    blocks, covered, total = [], 0, executed.total()
    for block, count in executed.most_common():
        if covered < SHARE * total:
            blocks.append(block)
            covered += count
    prices = zip(blocks, block_cycles(blocks, core))
    computing = sum(executed[block] / len(block) * price for block, price in prices)
    return computing * total / covered + int(moved) / core.bandwidth
