"""In LLVM IR, the test that the processor has what an exported program uses."""

from torch_ext._backend.processors import X86_LEVELS

# By glibc's number for a leaf of cpuid: that leaf, the register (eax is 0), and the bits that each level adds.
_BITS: dict[int, tuple[int, int, dict[str, tuple[int, ...]]]] = {
    0: (1, 2, {"x86-64-v2": (0, 9, 13, 19, 20, 23), "x86-64-v3": (12, 22, 27, 28, 29)}),
    1: (7, 1, {"x86-64-v3": (3, 5, 8), "x86-64-v4": (16, 17, 28, 30, 31)}),
    2: (0x80000001, 2, {"x86-64-v2": (0,), "x86-64-v3": (5,)}),
}
# The registers that the operating system must save, as bits of XCR0.
_SAVED = {"x86-64-v3": 0x06, "x86-64-v4": 0xE6}


def _machine_code(signature: str, code: str) -> str:
    """Defines a function by its bytes, since llvmlite has an assembler only for the machine that it runs on."""
    data = bytes.fromhex(code)
    listed = ", ".join(f"i8 {byte}" for byte in data)
    return f"define {signature} naked noinline nounwind prologue [{len(data)} x i8] [{listed}] {{ unreachable }}\n"


_INSTRUCTIONS = (
    # push rbx; mov eax, edi; xor ecx, ecx; cpuid; mov eax, ebx or ecx; pop rbx; ret
    _machine_code("i32 @cpuid.1(i32 %leaf)", "53 89f8 31c9 0fa2 89d8 5b c3")
    + _machine_code("i32 @cpuid.2(i32 %leaf)", "53 89f8 31c9 0fa2 89c8 5b c3")
    # xor ecx, ecx; xgetbv; ret
    + _machine_code("i32 @saved.registers()", "31c9 0f01d0 c3")
)


def _unless_has(value: str, mask: int) -> str:
    """Goes to `lacks` unless the i32 has these bits."""
    return f"""
  %{value}.kept = and i32 %{value}, {mask}
  %{value}.holds = icmp eq i32 %{value}.kept, {mask}
  br i1 %{value}.holds, label %{value}.next, label %lacks
{value}.next:"""


def processor_check(level: str) -> str:
    """Defines `i1 @processor.fits()`.

    In a virtual machine cpuid takes many microseconds, and nothing can be kept between calls. So glibc, which has
    asked already, is asked where it is there.
    """
    if level not in _SAVED:
        return "define i1 @processor.fits() nounwind {\n  ret i1 true\n}\n"
    levels, by_glibc, by_cpuid = X86_LEVELS[: X86_LEVELS.index(level) + 1], "", ""
    for index, (leaf, register, added) in _BITS.items():
        mask = sum(1 << bit for own in levels for bit in added.get(own, ()))
        by_glibc += f"""
  %leaf{index} = call ptr @__x86_get_cpuid_feature_leaf(i32 {index})
  %at{index} = getelementptr i32, ptr %leaf{index}, i64 {4 + register}
  %active{index} = load i32, ptr %at{index}{_unless_has(f"active{index}", mask)}"""
        # A processor that passes for leaf 1 has the later leaves, or gives zeros for them.
        by_cpuid += f"""
  %present{index} = call i32 @cpuid.{register}(i32 {leaf}){_unless_has(f"present{index}", mask)}"""
    return f"""
declare extern_weak ptr @__x86_get_cpuid_feature_leaf(i32)
{_INSTRUCTIONS}
define i1 @processor.fits() nounwind {{
  %has_glibc = icmp ne ptr @__x86_get_cpuid_feature_leaf, null
  br i1 %has_glibc, label %glibc, label %cpuid
glibc:{by_glibc}
  ret i1 true
cpuid:{by_cpuid}
  %saved = call i32 @saved.registers(){_unless_has("saved", _SAVED[level])}
  ret i1 true
lacks:
  ret i1 false
}}
"""
