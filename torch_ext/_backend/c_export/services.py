"""In LLVM IR, what an exported program has in place of the runtime. See csrc/runtime/abi.h.

It is compiled for the least processor of its architecture. Its own names have a dot, which no C name has.
"""

from torch_ext import _C
from torch_ext._backend.c_export.interface import Failure

# `%run` is on the caller's stack: the table of services, a copy of the context, and the first error.
TYPES = f"""
%context = type {{ ptr, ptr, i64, ptr, ptr }}
%run = type {{ [{_C.SERVICES_BYTES} x i8], %context, i32 }}
%job = type {{ ptr, ptr, i64, i64 }}
"""

_THREADS = f"""
define i32 @service.fail(ptr %run, i64 %handler, i64 %detail) nounwind {{
  %narrow = trunc i64 %handler to i32
  %code = add i32 %narrow, {Failure.FIRST_OWN.value}
  call void @note.error(ptr %run, i32 %code)
  ret i32 1
}}

define void @note.error(ptr %run, i32 %code) nounwind {{
  %error = getelementptr %run, ptr %run, i64 0, i32 2
  %old = cmpxchg ptr %error, i32 0, i32 %code monotonic monotonic
  ret void
}}

define i32 @load.error(ptr %run) nounwind {{
  %error = getelementptr %run, ptr %run, i64 0, i32 2
  %code = load atomic i32, ptr %error monotonic, align 4
  ret i32 %code
}}

define i32 @service.poll(ptr %run) nounwind {{
  %stop_at = getelementptr %run, ptr %run, i64 0, i32 1, i32 4
  %stop = load ptr, ptr %stop_at
  %has_none = icmp eq ptr %stop, null
  br i1 %has_none, label %done, label %look
look:
  %flag = load atomic volatile i32, ptr %stop monotonic, align 4
  %goes_on = icmp eq i32 %flag, 0
  br i1 %goes_on, label %done, label %stopped
stopped:
  call void @note.error(ptr %run, i32 {Failure.STOPPED.value})
  br label %done
done:
  %code = call i32 @load.error(ptr %run)
  ret i32 %code
}}

define void @run.share(ptr %job, i64 %k) nounwind {{
  %fields = load %job, ptr %job
  %kernel = extractvalue %job %fields, 0
  %slots = extractvalue %job %fields, 1
  %count = extractvalue %job %fields, 2
  %threads = extractvalue %job %fields, 3
  %low = mul i64 %count, %k
  %high = add i64 %low, %count
  %begin = udiv i64 %low, %threads
  %end = udiv i64 %high, %threads
  call void %kernel(ptr %slots, i64 %begin, i64 %end)
  ret void
}}

define i32 @service.share(ptr %run, ptr %kernel, ptr %slots, i64 %count, i64 %cycles) nounwind {{
  %job = alloca %job
  %context_at = getelementptr %run, ptr %run, i64 0, i32 1
  %context = load %context, ptr %context_at
  %parallel_for = extractvalue %context %context, 0
  %most = extractvalue %context %context, 2
  %worth = sdiv i64 %cycles, {_C.CYCLES_PER_THREAD}
  %useful = call i64 @llvm.smin.i64(i64 %worth, i64 %count)
  %threads = call i64 @llvm.smin.i64(i64 %useful, i64 %most)
  %is_several = icmp sgt i64 %threads, 1
  %has_pool = icmp ne ptr %parallel_for, null
  %shares = and i1 %is_several, %has_pool
  br i1 %shares, label %shared, label %alone
alone:
  call void %kernel(ptr %slots, i64 0, i64 %count)
  br label %done
shared:
  %with_kernel = insertvalue %job poison, ptr %kernel, 0
  %with_slots = insertvalue %job %with_kernel, ptr %slots, 1
  %with_count = insertvalue %job %with_slots, i64 %count, 2
  %fields = insertvalue %job %with_count, i64 %threads, 3
  store %job %fields, ptr %job
  %pool = extractvalue %context %context, 1
  call void %parallel_for(ptr %pool, ptr @run.share, ptr %job, i64 %threads)
  br label %done
done:
  %code = call i32 @load.error(ptr %run)
  ret i32 %code
}}
"""

# A buffer whose own memory holds a later carry changes contents with that one.
_UNDO_ROTATION = """
define i32 @service.undo_rotation(ptr %run, ptr %now, i64 %count, i64 %carries, i64 %bytes) nounwind {
entry:
  %spare = alloca [256 x i8], align 16
  %homes = getelementptr ptr, ptr %now, i64 %count
  br label %carry
carry:
  %k = phi i64 [0, %entry], [%next_k, %moved]
  %from_at = getelementptr ptr, ptr %now, i64 %k
  %from = load ptr, ptr %from_at
  %to_at = getelementptr ptr, ptr %homes, i64 %k
  %to = load ptr, ptr %to_at
  br label %find
find:
  %j = phi i64 [0, %carry], [%next_j, %find]
  %other_at = getelementptr ptr, ptr %now, i64 %j
  %other = load ptr, ptr %other_at
  %next_j = add i64 %j, 1
  %is_found = icmp eq ptr %other, %to
  br i1 %is_found, label %found, label %find
found:
  %is_home = icmp eq i64 %j, %k
  br i1 %is_home, label %moved, label %away
away:
  %is_needed = icmp slt i64 %j, %carries
  br i1 %is_needed, label %swap, label %copy
copy:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  br label %moved
swap:
  %done = phi i64 [0, %away], [%next_done, %swap]
  %left = sub i64 %bytes, %done
  %part = call i64 @llvm.smin.i64(i64 %left, i64 256)
  %first = getelementptr i8, ptr %from, i64 %done
  %second = getelementptr i8, ptr %to, i64 %done
  call void @llvm.memcpy.p0.p0.i64(ptr %spare, ptr %first, i64 %part, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %first, ptr %second, i64 %part, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %second, ptr %spare, i64 %part, i1 false)
  %next_done = add i64 %done, %part
  %has_more = icmp slt i64 %next_done, %bytes
  br i1 %has_more, label %swap, label %moved
moved:
  store ptr %from, ptr %other_at
  store ptr %to, ptr %from_at
  %next_k = add i64 %k, 1
  %has_carry = icmp slt i64 %next_k, %carries
  br i1 %has_carry, label %carry, label %end
end:
  ret i32 0
}
"""


def _rank_of(code: int, kind: str) -> str:
    """Returns the block that turns a key of one dtype into an int64 in the same order."""
    load = (
        f"key{code}:\n  %at{code} = getelementptr {kind}, ptr %keys, i64 %k\n  %v{code} = load {kind}, ptr %at{code}\n"
    )
    if kind == "i64":
        return load + f"  ret i64 %v{code}\n"
    if kind.startswith("i"):
        widen = "zext" if _C.DTYPE_NAMES[code] in ("bool", "uint8") else "sext"
        return load + f"  %w{code} = {widen} {kind} %v{code} to i64\n  ret i64 %w{code}\n"
    widen = "fpext" if kind == "float" else "bitcast"
    return load + f"  %w{code} = {widen} {kind} %v{code} to double\n  br label %real\n"


_KEYS = ("i8", "i8", "i8", "i16", "i32", "i64", "float", "double")  # in the order of DTYPE_NAMES

# A heap in the result keeps the best so far, with the worst on top, so that no other memory is needed.
_ORDER = f"""
define i64 @order.rank(ptr %keys, i64 %dtype, i64 %k) nounwind {{
  switch i64 %dtype, label %key0 [{" ".join(f"i64 {code}, label %key{code}" for code in range(len(_KEYS)))}]
{"".join(_rank_of(code, kind) for code, kind in enumerate(_KEYS))}
real:
  %value = phi double [%w6, %key6], [%w7, %key7]
  %bits = bitcast double %value to i64
  %size = and i64 %bits, {2**63 - 1}
  %negated = sub i64 0, %size
  %is_negative = icmp slt i64 %bits, 0
  %signed = select i1 %is_negative, i64 %negated, i64 %size
  %is_nan = fcmp uno double %value, %value
  %rank = select i1 %is_nan, i64 {2**63 - 1}, i64 %signed
  ret i64 %rank
}}

define i1 @order.precedes(ptr %keys, i64 %dtype, i64 %flip, i64 %first, i64 %second) nounwind {{
  %rank_a = call i64 @order.rank(ptr %keys, i64 %dtype, i64 %first)
  %rank_b = call i64 @order.rank(ptr %keys, i64 %dtype, i64 %second)
  %a = xor i64 %rank_a, %flip
  %b = xor i64 %rank_b, %flip
  %is_less = icmp slt i64 %a, %b
  %is_tied = icmp eq i64 %a, %b
  %is_earlier = icmp slt i64 %first, %second
  %answer = select i1 %is_tied, i1 %is_earlier, i1 %is_less
  ret i1 %answer
}}

define void @order.sink(ptr %keys, i64 %dtype, i64 %flip, ptr %heap, i64 %size, i64 %start, i64 %item) nounwind {{
entry:
  br label %level
level:
  %hole = phi i64 [%start, %entry], [%child, %lift]
  %hole_at = getelementptr i64, ptr %heap, i64 %hole
  %doubled = shl i64 %hole, 1
  %left = add i64 %doubled, 1
  %has_child = icmp slt i64 %left, %size
  br i1 %has_child, label %choose, label %place
choose:
  %after = add i64 %left, 1
  %has_two = icmp slt i64 %after, %size
  %right = select i1 %has_two, i64 %after, i64 %left
  %left_at = getelementptr i64, ptr %heap, i64 %left
  %right_at = getelementptr i64, ptr %heap, i64 %right
  %on_left = load i64, ptr %left_at
  %on_right = load i64, ptr %right_at
  %takes_right = call i1 @order.precedes(ptr %keys, i64 %dtype, i64 %flip, i64 %on_left, i64 %on_right)
  %child = select i1 %takes_right, i64 %right, i64 %left
  %worse = select i1 %takes_right, i64 %on_right, i64 %on_left
  %sinks = call i1 @order.precedes(ptr %keys, i64 %dtype, i64 %flip, i64 %item, i64 %worse)
  br i1 %sinks, label %lift, label %place
lift:
  store i64 %worse, ptr %hole_at
  br label %level
place:
  store i64 %item, ptr %hole_at
  ret void
}}

define i32 @service.order(ptr %run, ptr %all_keys, ptr %positions, i64 %dtype, i64 %rows, i64 %length, i64 %count,
                          i64 %is_falling) nounwind {{
entry:
  %flip = sub i64 0, %is_falling
  %width_at = getelementptr i8, ptr @order.widths, i64 %dtype
  %narrow_width = load i8, ptr %width_at
  %width = zext i8 %narrow_width to i64
  %row_bytes = mul i64 %width, %length
  %results = mul i64 %rows, %count
  %is_empty = icmp eq i64 %results, 0
  br i1 %is_empty, label %end, label %row
row:
  %r = phi i64 [0, %entry], [%next_r, %sorted]
  %keys_offset = mul i64 %r, %row_bytes
  %keys = getelementptr i8, ptr %all_keys, i64 %keys_offset
  %heap_offset = mul i64 %r, %count
  %heap = getelementptr i64, ptr %positions, i64 %heap_offset
  br label %build
build:
  %unplaced = phi i64 [%count, %row], [%node, %build]
  %node = sub i64 %unplaced, 1
  call void @order.sink(ptr %keys, i64 %dtype, i64 %flip, ptr %heap, i64 %count, i64 %node, i64 %node)
  %is_built = icmp eq i64 %node, 0
  br i1 %is_built, label %scan, label %build
scan:
  %k = phi i64 [%count, %build], [%next_k, %compare], [%next_k, %replace]
  %next_k = add i64 %k, 1
  %has_key = icmp slt i64 %k, %length
  br i1 %has_key, label %compare, label %take
compare:
  %worst = load i64, ptr %heap
  %is_better = call i1 @order.precedes(ptr %keys, i64 %dtype, i64 %flip, i64 %k, i64 %worst)
  br i1 %is_better, label %replace, label %scan
replace:
  call void @order.sink(ptr %keys, i64 %dtype, i64 %flip, ptr %heap, i64 %count, i64 0, i64 %k)
  br label %scan
take:
  %size = phi i64 [%count, %scan], [%last, %take]
  %last = sub i64 %size, 1
  %last_at = getelementptr i64, ptr %heap, i64 %last
  %item = load i64, ptr %last_at
  %top = load i64, ptr %heap
  store i64 %top, ptr %last_at
  call void @order.sink(ptr %keys, i64 %dtype, i64 %flip, ptr %heap, i64 %last, i64 0, i64 %item)
  %is_sorted = icmp eq i64 %last, 0
  br i1 %is_sorted, label %sorted, label %take
sorted:
  %next_r = add i64 %r, 1
  %has_row = icmp slt i64 %next_r, %rows
  br i1 %has_row, label %row, label %end
end:
  ret i32 0
}}

@order.widths = private constant [8 x i8] [i8 1, i8 1, i8 1, i8 2, i8 4, i8 8, i8 4, i8 8]
"""

SERVICES = _THREADS + _UNDO_ROTATION + _ORDER
