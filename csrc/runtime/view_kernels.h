// `view` and `as_strided` for the lazy device, as kernels that torch calls without Python.
#pragma once

namespace tx::runtime {

// Registers them for the extension device, for good. `connect_aten` must have been called.
void register_view_kernels();

}  // namespace tx::runtime
