"""What is written for AArch64 as a host."""

import subprocess
from pathlib import Path

import pytest
from c_programs import needs_qemu

from torch_ext._backend import jit, processors

SOURCES = Path(__file__).parent.parent.parent / "csrc"


@pytest.mark.parametrize(
    ("triple", "cpu"), [("arm64-apple-darwin24.0.0", "apple-m1"), ("aarch64-unknown-linux-gnu", "neoverse-n1")]
)
def test_an_arm_host_gets_neon_without_a_list_of_features(monkeypatch, triple, cpu):
    def refuse():
        raise RuntimeError("failed to get host cpu features.")

    monkeypatch.setattr(processors.llvm(), "get_host_cpu_features", refuse)
    monkeypatch.setattr(processors.llvm(), "get_process_triple", lambda: triple)
    monkeypatch.setattr(processors.llvm(), "get_host_cpu_name", lambda: cpu)
    own = processors.this_processor()
    assert own.level == "aarch64"
    code = """define <4 x float> @run(<4 x float> %x) {
        %y = call <4 x float> @llvm.fma.v4f32(<4 x float> %x, <4 x float> %x, <4 x float> %x)
        ret <4 x float> %y
    }"""
    assert b"fmaf" not in jit.Jit(own).compile(code)


@needs_qemu
@pytest.mark.skipif(not SOURCES.exists(), reason="the sources are not here")
def test_the_processors_own_code_under_qemu(tmp_path):
    (tmp_path / "main.cpp").write_text("""
        #include "support/processor.h"
        int main() {
          volatile float tiny = 1e-38f, huge = 1e30f;
          const bool was_gradual = tiny / 4 > 0;
          tx::set_float_control(tx::float_control() | 1 << 24);  // flush to zero
          tx::spin_hint();
          alignas(64) char from[64] = {[0] = 7}, to[64];
          tx::write_line_uncached(from, to), tx::finish_uncached_writes();
          const bool saturates = static_cast<int>(huge) > 0;
          return !(was_gradual && tiny / 4 == 0 && to[0] == 7 && saturates == tx::kHostSaturates);
        }
    """)
    subprocess.run(["aarch64-linux-gnu-g++", "-static", f"-I{SOURCES}", "main.cpp"], cwd=tmp_path, check=True)
    assert subprocess.run(["qemu-aarch64", tmp_path / "a.out"]).returncode == 0
