"""Finding the core of an Arm machine from what Linux says about it."""

from pathlib import Path

import pytest

from onnxcc.targets import catalog

ARMV8 = "fp asimd evtstrm crc32 cpuid"
ARMV82 = f"{ARMV8} aes atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has the catalog read its system files from a folder, on a machine with these cores."""

    def describe(features, parts):
        entries = (
            f"processor\t: {k}\nFeatures\t: {features}\nCPU part\t: {part}\n"
            for k, part in enumerate(parts)
        )
        (tmp_path / "proc").mkdir()
        (tmp_path / "proc/cpuinfo").write_text("\n".join(entries))
        monkeypatch.setattr(catalog, "Path", lambda path: tmp_path / Path(path).relative_to("/"))
        monkeypatch.setattr(catalog.platform, "machine", lambda: "aarch64")
        monkeypatch.setattr(catalog, "_cpuinfo", catalog._cpuinfo.__wrapped__)
        return catalog.host.__wrapped__()

    return describe


@pytest.mark.parametrize(
    ("features", "parts", "like"),
    [
        (ARMV8, ["0xd03"] * 4, "cortex-a53"),
        (ARMV8, ["0xd08"] * 4, "cortex-a72"),
        (ARMV82, ["0xd0b"] * 4, "cortex-a76"),
        (ARMV82, ["0xd05"] * 4 + ["0xd0b"] * 4, "cortex-a76"),
        (f"{ARMV82} sve i8mm bf16", ["0xd49"], "neoverse-n2"),
        (ARMV82, ["0xd05"] * 6 + ["0xd41"] * 2, "aarch64-linux+dotprod+fp16"),
    ],
)
def test_host_finds_its_core_and_extensions(machine, features, parts, like):
    expected, found = catalog.find_target(like), machine(features, parts)
    assert (found.core, found.isa.enabled) == (expected.core, expected.isa.enabled)
